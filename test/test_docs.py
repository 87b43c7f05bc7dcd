"""The docs, RFCs and docstrings against the code: examples run, and signatures match."""

import doctest
import inspect
import pkgutil
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import paddle
import pytest
import yaml
from sphinx.cmd.build import build_main

import paddle_ext
from flows import in_mode
from paddle_ext._commands import cli
from paddle_ext.examples import train

ROOT = Path(__file__).parents[1]
RFCS = sorted(ROOT.glob("rfc/*.md"))
ENGLISH = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")])
# The other Chinese pages have the English ones' code.
PAGES = [ROOT / "README.md", *ENGLISH, ROOT / "docs/zh/quick_start.md", *RFCS]
PUBLIC = ["paddle_ext.install"] + [
    f"paddle_ext.{package}.{name}"
    for package in paddle_ext.__all__
    for name in getattr(getattr(paddle_ext, package), "__all__", ())
]


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty folder, and afterwards Paddle as it was."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(paddle.optimizer, "__all__", list(paddle.optimizer.__all__))
    monkeypatch.setattr(paddle.optimizer.asgd, "ASGD", paddle.optimizer.ASGD)
    with in_mode("dynamic"), mock.patch.dict(vars(paddle.optimizer)):
        yield
        paddle.disable_static()


def blocks(page):
    """Each block's language and text."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def path_of(page):
    return str(page.relative_to(ROOT))


def run_command(line):
    """Commands that install, or that take minutes, are only checked. Other tests run those."""
    words = shlex.split(line, comments=True)
    if words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    elif words[:2] == ["pip", "install"]:
        extras = re.findall(r"\w+", "".join(word for word in words if word.startswith(".[")))
        assert all(f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text() for extra in extras)
        assert all((ROOT / word).exists() for word in words if word.endswith(".txt"))
    elif words[0] == "paddle-ext":
        with mock.patch.object(train, "run"):
            cli.main(words[1:])
    else:
        subprocess.run(["bash", "-c", line], check=True, timeout=200)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=path_of)
def test_a_pages_examples_run_in_order(page, sandbox):
    names = {}
    for language, text in blocks(page):
        if file := re.match(r"# (\S+\.(?:py|xsh))\n", text):
            Path(file[1]).parent.mkdir(exist_ok=True)
            Path(file[1]).write_text(text[file.end() :], "utf-8")
        elif language == "json":
            Path("config.json").write_text(text)
        elif language == "diff":
            script = {"paddle": paddle, "model": paddle.nn.Linear(2, 2)}
            exec(re.sub(r"(?m)^[-+ ] ", "", text), script)
        elif language == "python":
            exec(compile(text, str(page), "exec"), names)
        elif language == "sh":
            for line in text.strip().splitlines():
                run_command(line)
        elif language == "bash":
            # Commands for other machines.
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        else:
            assert language in ("text", "math", "yaml")


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstrings_example_runs(name, sandbox):
    (example, *_) = doctest.DocTestFinder().find(pkgutil.resolve_name(name))
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, repr(p.default)) for p in found if p.name != "self"]


def assert_signature(text):
    name, arguments = re.fullmatch(r"([\w.]+)\((.*)\)", text).groups()
    assert parameters(eval(f"lambda {arguments}: None")) == parameters(pkgutil.resolve_name(name))


def own_methods(public):
    """Those that a class adds to what Paddle's base class has."""
    stock = [base for base in public.__mro__ if base.__module__.startswith("paddle.")]
    names = (name for name, _ in inspect.getmembers(public, callable) if name[0] != "_")
    return {name for name in names if not any(hasattr(base, name) for base in stock)}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_chinese_page_has_the_codes_signatures_and_defaults(name):
    public = pkgutil.resolve_name(name)
    text = (ROOT / f"docs/zh/api/{name.split('.')[-1]}_cn.rst").read_text("utf-8")
    (signature,) = re.findall(r"(?m)^\.\. py:(?:class|function):: (.*)", text)
    assert signature.startswith(f"{name}(")
    assert_signature(signature)
    assert f"COPY-FROM: {name}\n" in text
    if twin := re.search(r"(?m)^与 :class:`~(\S+)` 相同。$", text):
        assert parameters(pkgutil.resolve_name(twin[1])) == parameters(public)
        return
    described = re.findall(r"(?m)^- \*\*(\w+)\*\* .*?(?:默认值为 ``(.*)``。)?$", text)
    assert [
        (argument, repr(eval(default) if default else inspect.Parameter.empty))
        for argument, default in described
    ] == [(argument, default) for argument, _, default in parameters(public)]
    methods = re.findall(r"(?m)^(\w+)(\(.*\))\n'+$", text.replace("\\*", "*"))
    for method, arguments in methods:
        assert_signature(f"{name}.{method}{arguments}")
    if inspect.isclass(public):
        assert own_methods(public) <= {method for method, _ in methods}


@pytest.mark.parametrize("rfc", RFCS, ids=lambda path: path.name)
def test_an_rfc_has_the_codes_signatures_and_ops(rfc):
    ops = {op["op"]: op["args"] for op in yaml.safe_load((ROOT / "ops.yaml").read_text())}
    (signatures,), (entries,) = (
        [t for kind, t in blocks(rfc) if kind == k] for k in ("text", "yaml")
    )
    for signature in signatures.splitlines():
        assert_signature(signature)
    assert all(ops[entry["op"]] == entry["args"] for entry in yaml.safe_load(entries))
    assert f"| 文件名 | {rfc.name} |" in rfc.read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def numbers(text):
    return {float(one.replace(",", "")) for one in re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", text)}


def test_the_readmes_figures_are_those_of_the_benchmarks():
    readme = (ROOT / "README.md").read_text("utf-8")
    results = readme.partition("## How well does it work?")[2].partition("\n## ")[0]
    claims = re.findall(r"(?m)^\| \[.*", results)
    page = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    sections = {
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"): text
        for heading, text in re.findall(r"(?ms)^#+ ([^\n]*)(.*?)(?=^#|\Z)", page)
    }
    assert claims
    for claim in claims:
        cited = " ".join(sections[one] for one in re.findall(r"benchmarks\.md#([\w-]+)", claim))
        assert numbers(re.sub(r"\]\(.*?\)", "", claim)) - numbers(cited) == set(), claim


def outline(page):
    """What a translation keeps: the code, and each heading, table row and list item."""
    code = [(language, re.sub("#.*", "", text)) for language, text in blocks(page)]
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    return code, re.findall(r"(?m)^(#+ |\||- |\d\. )", prose)


@pytest.mark.parametrize("page", [p for p in ENGLISH if p.name != "benchmarks.md"], ids=path_of)
def test_the_chinese_manual_has_the_same_page(page):
    assert outline(ROOT / "docs/zh" / page.relative_to(ROOT / "docs")) == outline(page)


@pytest.mark.parametrize("page", ["troubleshooting.md", "zh/troubleshooting.md"])
def test_troubleshooting_quotes_real_messages(page):
    sources = [*ROOT.glob("python/**/*.py"), *ROOT.glob("phi_kernels/glue/*.cc")]
    code = "".join(path.read_text("utf-8") for path in sources)
    quoted = re.findall(r"(?m)^\| `([^`]*)` \|", (ROOT / "docs" / page).read_text("utf-8"))
    assert quoted
    assert [message for message in quoted if message not in code] == []


def test_the_chinese_manual_builds_without_warnings(tmp_path):
    assert build_main(["-W", "-q", str(ROOT / "docs/zh"), str(tmp_path)]) == 0
    page = (tmp_path / "api/ASGD_cn.html").read_text("utf-8")
    assert "<math" in page
    assert "set_batch_index</span>" in page
