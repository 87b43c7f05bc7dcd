"""`paddle-ext run` as a stand-in for `python`: what the script sees, and what passes through."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [str(Path(sys.executable).with_name("paddle-ext")), "run"]
MODULE = [sys.executable, "-m", "paddle_ext", "run"]
TWO_RANKS = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ID": "0"}
WHAT_IT_SEES = """
import atexit, os, pickle, sys, zlib
import neighbour
class Own: pass
print(__name__, __file__, __spec__, __package__, sys.argv, sys.path, "paddle" in sys.modules)
print(zlib.crc32(repr(sorted(os.environ.items())).encode()))
atexit.register(lambda: print(pickle.dumps(Own())))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "a job").mkdir()
    (tmp_path / "a job/neighbour.py").touch()

    def start_script(command, text, *arguments, environment=TWO_RANKS):
        (tmp_path / "a job/train.py").write_text(text)
        return subprocess.Popen(
            [*command, "a job/train.py", *arguments],
            cwd=tmp_path,
            env={k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell that runs the tests in the background may have made them ignore it.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start_script


def outcome(process):
    out, errors = process.communicate(timeout=120)
    lines = errors.splitlines()
    ours = [line for line in lines if line.startswith("paddle-ext: ")]
    return (process.returncode, out, [line for line in lines if line not in ours]), ours


@pytest.mark.parametrize("command", [COMMAND, [*MODULE, "--bits", "2"]])
@pytest.mark.parametrize(
    ("environment", "why"), [(TWO_RANKS, "did not import Paddle"), ({}, "the only rank")]
)
def test_the_script_sees_what_it_sees_under_python(start, command, environment, why):
    arguments = WHAT_IT_SEES, "--bits", "7", "-h", "--", "$HOME; x"
    expected, _ = outcome(start([sys.executable], *arguments, environment=environment))
    seen, (line,) = outcome(start(command, *arguments, environment=environment))
    assert seen == expected
    assert seen[0] == 0
    assert why in line


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    1 / 0\ntry:\n    f()\nexcept Exception as e:\n    raise KeyError(3) from e",
        "import sys; sys.exit(7)",
        "import sys; sys.exit('why')",
        "def (",
        "import sys; sys.excepthook = lambda *e: print('own hook'); 1 / 0",
        "raise KeyboardInterrupt",
    ],
)
def test_tracebacks_and_the_exit_status_pass_through(start, text):
    expected, _ = outcome(start([sys.executable], text))
    assert outcome(start(COMMAND, text))[0] == expected
    assert expected[0] != 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_output_is_unbuffered_and_signals_reach_the_script(start, number):
    process = start(COMMAND, "import os, time\nprint(os.getpid())\ntime.sleep(100)")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(number)
    assert outcome(process)[0][0] == -number


@pytest.mark.parametrize("first", ["paddle", "paddle_ext.optimizer"])
def test_the_script_sets_flags_before_paddle_is_imported(start, first):
    text = f"""
import os
os.environ["FLAGS_check_nan_inf_level"] = "3"
import {first}, paddle
print(paddle.get_flags("FLAGS_check_nan_inf_level"))
"""
    (status, out, _), (line,) = outcome(start(COMMAND, text))
    assert (status, out) == (0, "{'FLAGS_check_nan_inf_level': 3}\n")
    assert line == "paddle-ext: nothing was compressed: no optimizer took a step."


def test_only_rank_0_prints(start):
    _, ours = outcome(start(COMMAND, "", environment=TWO_RANKS | {"PADDLE_TRAINER_ID": "1"}))
    assert ours == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give the training script"), (["no.py"], "no file 'no.py'"), (["--bits", "3"], "--bits")],
)
def test_bad_arguments(arguments, message):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]
