"""The `paddle-ext` command."""

import argparse
import sys
from collections.abc import Sequence

from _paddle_ext_command import run
from paddle_ext._commands import doctor, probe
from paddle_ext.ce import _command as kpi
from paddle_ext.examples import train
from paddle_ext.monitor import _compare


def main(argv: Sequence[str] | None = None) -> None:
    description = "Gradient compression and fast optimizers for PaddlePaddle."
    parser = argparse.ArgumentParser(prog="paddle-ext", description=description)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (
        ("run", run),
        ("probe", probe),
        ("doctor", doctor),
        ("train", train),
        ("kpi", kpi),
        ("grad-compare", _compare),
    ):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"paddle-ext: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
