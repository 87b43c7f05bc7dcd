"""Sphinx's settings, with Paddle's COPY-FROM and formulas that need no download."""

import inspect
import pkgutil
import re
import textwrap

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

project = html_title = "paddle-ext 中文手册"
language = "zh_CN"
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "nature"
html_show_copyright = html_show_sourcelink = False
html_math_renderer = "mathml"
nitpicky = True
smartquotes = False
toc_object_entries = False


def _example(match):
    _, example = inspect.getdoc(pkgutil.resolve_name(match[1])).split("Examples:\n")
    code = re.sub(r" +# doctest:.*", "", textwrap.dedent(example))
    return ".. code-block:: pycon\n\n" + textwrap.indent(code, "    ")


def _copy_examples(app, name, source):
    source[0] = re.sub(r"(?m)^COPY-FROM: (\S+)$", _example, source[0])


def _mathml(translator, node):
    is_block = isinstance(node, nodes.math_block)
    for equation in node.astext().strip().split("\n\n"):
        markup = tex2mathml(equation, is_block)
        translator.body.append(f"<p>{markup}</p>" if is_block else markup)
    raise nodes.SkipNode


def setup(app):
    app.connect("source-read", _copy_examples)
    app.add_html_math_renderer("mathml", (_mathml, None), (_mathml, None))
