"""Starts `paddle-ext` from outside the package, which can't be imported without its Paddle."""

import sys


def main() -> None:
    try:
        from paddle_ext import _cli
    except ImportError as error:
        sys.exit(str(error))
    _cli.main()
