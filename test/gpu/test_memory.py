"""The emulated kernels under AddressSanitizer, with the large tables of a recent driver."""

import os
import subprocess
import sys
from pathlib import Path

import devices
import pytest


@pytest.mark.skipif(not devices.UNDER_ASAN, reason="the next test runs it under the sanitizer")
def test_a_read_past_a_tensors_end_is_found(emulated):
    grad, found = emulated.zeros(255), emulated.zeros(1, "bool")
    if not (child := os.fork()):
        emulated.run("check", [{"grad": grad, "numel": 256}], limit=1, found=found)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 77


@pytest.mark.long
def test_the_emulated_kernels_stay_inside_their_tensors():
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:exitcode=77",
        "EMULATED_DRIVER": "12010",
    }
    chosen = ["-k", "(emulated or read_past) and not stay_inside", Path(__file__).parent]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--capture=sys", *chosen],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "SKIPPED" not in done.stdout
