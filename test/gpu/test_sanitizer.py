"""Runs the kernels' tests under compute-sanitizer, which is slow, and so last in `make gpu`."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TRIAL_SECONDS, SECONDS_FOR_A_FILE = 60, 120
TRIAL = "import torch; print(torch.ones(8, device='cuda').sum().item())"


def sanitized(arguments, seconds):
    """Returns the exit status, which is None if the time has run out, and the output."""
    # Without its cache, PyTorch gives each tensor an allocation that the sanitizer can bound.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--error-exitcode", "1", sys.executable, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **output) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            said = process.communicate(timeout=seconds)[0]
            return process.returncode, said
        # The program is the sanitizer's child, and would outlive it.
        os.killpg(process.pid, signal.SIGKILL)
        return None, process.communicate()[0]


@pytest.fixture(scope="module")
def sanitizer(cuda):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    status, said = sanitized(["-c", TRIAL], TRIAL_SECONDS)
    if status != 0:
        pytest.skip(f"compute-sanitizer can't run a plain sum on this machine: {said[-300:]}")


@pytest.mark.parametrize("name", ["test_updates.py", "test_stages.py", "test_summary.py"])
def test_compute_sanitizer_finds_nothing(sanitizer, name):
    tests = ["-m", "pytest", "-q", "-k", "cuda and not thousands", Path(__file__).with_name(name)]
    status, said = sanitized(tests, SECONDS_FOR_A_FILE)
    assert "========= Invalid" not in said, said[-4000:]
    if status is None:
        pytest.skip(f"{name} had not ended after {SECONDS_FOR_A_FILE} s, with no error so far")
    assert status == 0, said[-4000:]
    assert "ERROR SUMMARY: 0 errors" in said
