"""Run an unchanged training script under Paddle's launcher, with its gradients compressed."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bits",
        type=int,
        choices=(1, 2, 4),
        help="for each gradient element (default: 1 for SGD, Momentum, Adam and AdamW, else 4)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]")
    parser.set_defaults(run=lambda args: _start(parser, args))


def main(argv: list[str]) -> NoReturn:
    usage = "%(prog)s [--bits {1,2,4}] SCRIPT [ARGUMENT ...]"
    parser = argparse.ArgumentParser("paddle-ext run", usage, __doc__)
    configure(parser)
    _start(parser, parser.parse_args(argv))


def _start(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    """A new Python takes this process's place, so signals and the exit status are the script's."""
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("give the training script, and then its arguments.")
    if not Path(command[0]).is_file():
        parser.error(f"SCRIPT must be a Python file, but there is no file {command[0]!r}.")
    if int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) > 1:
        command = [str(Path(__file__).with_name("script.py")), str(args.bits or 0), *command]
    else:
        print(
            "paddle-ext: nothing is compressed, since this is the only rank. Start several with "
            "python -m paddle.distributed.launch.",
            file=sys.stderr,
            flush=True,
        )
    os.execv(sys.executable, [sys.executable, "-u", "--", *command])
