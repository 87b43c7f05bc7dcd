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
TWO_RANKS["PADDLE_CURRENT_ENDPOINT"] = "127.0.0.1:1"
WHAT_IT_SEES = """
import atexit, os, pickle, sys, zlib
import neighbour
class Own: pass
print(own)
print(__name__, __file__, __spec__, __package__, sys.argv, sys.path, "paddle" in sys.modules)
print(zlib.crc32(repr(sorted(x for x in os.environ.items() if x[0] != "PADDLE_EXT_RUN")).encode()))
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


@pytest.mark.parametrize("command", [COMMAND, [*MODULE, "--bits", "2"], [*COMMAND, sys.executable]])
@pytest.mark.parametrize("environment", [TWO_RANKS, {}])
def test_the_script_sees_what_it_sees_under_python(start, command, environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.own = 7")
    environment = environment | {"PYTHONPATH": str(tmp_path)}
    arguments = WHAT_IT_SEES, "--bits", "7", "-h", "--", "$HOME; x"
    (_, expected, _), _ = outcome(start([sys.executable], *arguments, environment=environment))
    seen, lines = outcome(start(command, *arguments, environment=environment))
    assert seen == (0, expected, [])
    assert ["started no job" in line for line in lines] == [True] * (len(environment) == 1)


def test_a_python_that_is_no_rank_imports_next_to_nothing(start):
    text = "import sys; print(*sys.modules); import paddle; print('paddle_ext' in sys.modules)"
    (_, plain, _), _ = outcome(start([sys.executable], text.partition("; import p")[0]))
    (_, seen, _), _ = outcome(start(COMMAND, text, environment={}))
    assert "_paddle_ext_command" not in plain
    added = {name.partition(".")[0] for name in {*seen.split()} - {*plain.split()}}
    assert added - sys.stdlib_module_names == {"_paddle_ext_command", "False"}
    assert added.isdisjoint({"argparse", "json", "typing"})


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    1 / 0\ntry:\n    f()\nexcept Exception as e:\n    raise KeyError(3) from e",
        "import sys; sys.exit(7)",
        "import sys; sys.exit('why')",
        "def (",
        "import sys; sys.excepthook = lambda *e: print('own hook'); 1 / 0",
        "raise KeyboardInterrupt",
        "import os; os.kill(os.getpid(), 9)",
    ],
)
@pytest.mark.parametrize("environment", [TWO_RANKS, {}])
def test_tracebacks_and_the_exit_status_pass_through(start, text, environment):
    expected, _ = outcome(start([sys.executable], text))
    assert outcome(start(COMMAND, text, environment=environment))[0] == expected
    assert expected[0] != 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("environment", [TWO_RANKS, {}])
def test_output_is_unbuffered_and_signals_reach_the_script(start, number, environment):
    process = start(COMMAND, "import time\nprint(1)\ntime.sleep(200)", environment=environment)
    assert process.stdout.readline() == "1\n"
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


@pytest.mark.parametrize("environment", [TWO_RANKS, {}])
@pytest.mark.parametrize(
    ("first_line", "status", "said"),
    [("", 3, "ran with x"), ("#!/no/such/shell", 126, "#! line"), ("#!/bin/sh\r", 126, "Windows")],
)
def test_a_script_with_no_or_a_bad_first_line(tmp_path, environment, first_line, status, said):
    (script := tmp_path / "train").write_text(f"{first_line}\necho ran with $1; exit 3\n")
    script.chmod(0o755)
    done = subprocess.run(
        [*COMMAND, script, "x"], env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.returncode, said in done.stdout + done.stderr) == (status, True)
    assert "Traceback" not in done.stderr


def test_a_rank_prints_the_last_line_if_the_temporary_folder_is_removed(start, tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    text = f"""
import os, shutil
shutil.rmtree({str(folder)!r})
os.environ.update({TWO_RANKS})
import paddle
"""
    (status, _, errors), lines = outcome(start(COMMAND, text, environment={"TMPDIR": str(folder)}))
    assert (status, "Traceback" in "".join(errors)) == (0, False)
    assert lines == ["paddle-ext: nothing was compressed: no optimizer took a step."]


def test_an_ignored_sigchld_hangs_nothing():
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    done = subprocess.run([*COMMAND, "sh", "-c", "exit 5"], preexec_fn=ignore, timeout=30)
    assert done.returncode == 5


def test_only_rank_0_prints(start):
    second = TWO_RANKS | {"PADDLE_TRAINER_ID": "1"}
    assert outcome(start(COMMAND, "import paddle", environment=second))[1] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give the command"), (["no.py"], "no file 'no.py'"), (["--bits", "3"], "--bits")],
)
def test_bad_arguments(arguments, message):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]
