"""Starts `paddle-ext` from outside the package, which can't be imported without its Paddle."""

import os
import sys

# Holds `run`'s options, as JSON, for the Pythons that its command starts. See paddle_ext.pth.
VARIABLE = "PADDLE_EXT_RUN"


def is_rank() -> bool:
    """Some clusters set the number of ranks for a whole command, too."""
    size = int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))
    return size > 1 and "PADDLE_CURRENT_ENDPOINT" in os.environ


def main() -> None:
    # Importing Paddle takes seconds, and changes the environment.
    if sys.argv[1:2] == ["run"]:
        from _paddle_ext_command import run

        run.main(sys.argv[2:])
    try:
        from paddle_ext._commands import cli
    except ImportError as error:
        sys.exit(str(error))
    cli.main()
