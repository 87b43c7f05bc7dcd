"""Starts `paddle-ext` from outside the package, which can't be imported without its Paddle."""

import sys


def main() -> None:
    try:
        from paddle_ext._commands import cli
    except ImportError as error:
        sys.exit(str(error))
    cli.main()
