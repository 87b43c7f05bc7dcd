"""Usage: python -m codegen OPS_YAML... OUTPUT_FOLDER"""

import argparse
import sys
from pathlib import Path

import jinja2

from codegen.schema import SchemaError, parse

_HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops_yaml", type=Path, nargs="+")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        ops = parse(*args.ops_yaml)
    except SchemaError as error:
        sys.exit(str(error))
    headers = [
        path.relative_to(_HERE.parent).as_posix()
        for folder in ("infermeta", "impl")
        for path in sorted((_HERE.parent / "phi_kernels" / folder).glob("*.h"))
    ]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for name in templates.list_templates(["j2"]):
        text = templates.get_template(name).render(ops=ops, headers=headers)
        target = args.output / name.removesuffix(".j2")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
