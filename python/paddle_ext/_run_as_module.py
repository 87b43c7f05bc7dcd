"""Hands `python -m paddle_ext run` over at once, since importing Paddle changes the environment."""

import sys

# While Python looks for the module, "-m" stands where the module's name was.
if sys.argv[:2] == ["-m", "run"] and sys.orig_argv[-len(sys.argv)] in (
    "paddle_ext",
    "-mpaddle_ext",
):
    from _paddle_ext_command import run

    run.main(sys.argv[2:])
