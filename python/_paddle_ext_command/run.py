"""Run any command or script, and compress the gradients of every Paddle job that it starts."""

import argparse
import contextlib
import errno
import functools
import json
import math
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from _paddle_ext_command import VARIABLE, is_rank, report

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bits",
        type=str.lower,
        choices=("1", "2", "4", "32", "auto"),
        help="for each gradient element (default: 1 for SGD, Momentum, Adam and AdamW, 32 for "
        "LBFGS, else 4); auto takes the most exact setting that is about as fast as the fastest",
    )
    parser.add_argument(
        "--dense",
        action="append",
        default=[],
        metavar="PATTERN",
        help="send the parameters with such a name exactly, as in 'head.*'; may be repeated",
    )
    parser.add_argument(
        "--log-every",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="how often rank 0 logs the saving and the time (default: 300); 0 turns that off",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND [ARGUMENT ...]")
    parser.set_defaults(run=lambda args: _start(parser, args))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds, or 0, but is {text!r}")


def main(argv: list[str]) -> NoReturn:
    usage = (
        "%(prog)s [--bits {1,2,4,32,auto}] [--dense PATTERN] [--log-every SECONDS] "
        "COMMAND [ARGUMENT ...]"
    )
    parser = argparse.ArgumentParser("paddle-ext run", usage, __doc__)
    configure(parser)
    _start(parser, parser.parse_args(argv))


def _start(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("give the command or the training script, and then its arguments.")
    is_program = shutil.which(command[0]) and not command[0].endswith(".py")
    if not is_program and not Path(command[0]).is_file():
        parser.error(f"there is no program and no file {command[0]!r}.")
    if not is_program:
        command = (
            ["bash", *command]
            if command[0].endswith(".sh")
            else [sys.executable, "-u", "--", *command]
        )
    options = {"bits": args.bits, "dense": sorted(args.dense), "log_every": args.log_every}
    # Python ignores the first two, which its children would inherit. While SIGCHLD is ignored, the
    # command's end can't be awaited.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    if is_rank():
        # A launcher has started this process as a rank, which prints its own last line.
        _execute(os.execvpe, command, options)
    with tempfile.TemporaryDirectory(prefix="paddle-ext-") as folder:
        status = _wait_for(command, options | {"reports": folder})
        # If the folder has been removed, the first rank has printed the line itself.
        if Path(folder).exists():
            report.say(report.last_line(report.read_all(Path(folder))))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)


def _execute(start: Callable[..., int], command: list[str], options: dict[str, Any]) -> int:
    """As a shell would, it runs a script that has no `#!` line under bash, and ends with status 126
    if the command can't be started."""
    environment, path = os.environ | {VARIABLE: json.dumps(options)}, shutil.which(command[0])
    try:
        return start(command[0], command, environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC and path:
            return start("bash", ["bash", "--", path, *command[1:]], environment)
        hint = "Check the program on its #! line, and that the line has no Windows ending."
        report.say(f"{command[0]!r} can't be started: {error.strerror}. {hint}")
        sys.exit(126)


def _wait_for(command: list[str], options: dict[str, Any]) -> int:
    """Returns its exit status, or minus the signal that has ended it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {*_PASSED_ON, signal.SIGCHLD})
    child = _execute(functools.partial(os.posix_spawnp, setsigmask=mask), command, options)
    while True:
        found = signal.sigwaitinfo(awaited)
        # A terminal's signals have no sender, and have reached the command too.
        if found.si_signo in _PASSED_ON and found.si_pid not in (0, child):
            os.kill(child, found.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
