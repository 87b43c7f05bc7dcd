"""Starts `paddle-ext` from outside the package, which can't be imported without its Paddle."""

import sys

from _paddle_ext_command import run


def main() -> None:
    # The script must be the first to import Paddle, so that it can still set Paddle's flags.
    if sys.argv[1:2] == ["run"]:
        run.main(sys.argv[2:])
    try:
        from paddle_ext._commands import cli
    except ImportError as error:
        sys.exit(str(error))
    cli.main()
