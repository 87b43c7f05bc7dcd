"""Usage: python -m codegen OPS_YAML OUTPUT_FOLDER"""

import argparse
import sys
from pathlib import Path

import jinja2

from codegen import loops
from codegen.schema import SchemaError, parse

_HERE = Path(__file__).parent


def _headers(pattern: str) -> list[str]:
    found = (_HERE.parent / "phi_kernels").glob(pattern)
    return sorted(path.relative_to(_HERE.parent).as_posix() for path in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops_yaml", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        ops = parse(args.ops_yaml, [_HERE.parent / name for name in _headers("format*/ops.yaml")])
    except SchemaError as error:
        sys.exit(str(error))
    loop_headers = _headers("cpu/*_loop.h")
    values = {
        "ops": ops,
        "headers": _headers("infermeta/*.h") + _headers("impl/*.h") + _headers("format*/kernels.h"),
        "formula_headers": _headers("funcs/*.h"),
        "loop_headers": loop_headers,
        "loops": loops.find(_HERE.parent / header for header in loop_headers),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for name in templates.list_templates(["j2"]):
        text = templates.get_template(name).render(values)
        target = args.output / name.removesuffix(".j2")
        target.parent.mkdir(parents=True, exist_ok=True)
        # An unchanged file keeps its date, so that editing a loop doesn't rebuild every kernel.
        if not target.exists() or target.read_text("utf-8") != text:
            target.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
