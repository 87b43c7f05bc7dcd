"""Finds the Paddle to build against, and a CUDA compiler that suits it. Prints CMake's variables.

It does not import Paddle, whose GPU build needs a driver for that, which `docker build` lacks.
"""

from __future__ import annotations

import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_VOLTA = 70
# Each one's code also runs on the later GPUs of its family.
_FAMILIES = (70, 75, 80, 90, 100, 120)
_OR_OFF = "or set PADDLE_EXT_CUDA=OFF to build for the CPU alone"


def find_paddle() -> Path:
    """pip hides the user's own Paddle from an isolated build, and brings a CPU one."""
    own = site.getsitepackages() + [site.getusersitepackages()] * (sys.prefix == sys.base_prefix)
    for folder in [*(one for one in own if one not in sys.path), *sys.path]:
        if Path(folder, "paddle/version/__init__.py").is_file():
            return Path(folder, "paddle").resolve()
    sys.exit("paddle-ext builds against Paddle: pip install paddlepaddle")


def find_nvcc() -> str:
    """One that works with this machine's C++ compiler."""
    named = os.environ.get("CUDACXX")
    nvcc = shutil.which(named or "nvcc") or (not named and shutil.which("/usr/local/cuda/bin/nvcc"))
    if not nvcc:
        sys.exit(f"GPU kernels need nvcc: put it on PATH, name it in CUDACXX, {_OR_OFF}.")
    host = ["-ccbin", compiler] if (compiler := os.environ.get("CUDAHOSTCXX")) else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text("#include <vector>\n__global__ void Trial() {}\n")
        command = [nvcc, *host, *os.environ.get("CUDAFLAGS", "").split(), "-c", "trial.cu"]
        trial = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if trial.returncode:
        sys.exit(
            f"{nvcc} can't compile on this machine:\n{trial.stderr}\nName a C++ compiler that it "
            f"accepts, as in CUDAHOSTCXX=g++-12, {_OR_OFF}."
        )
    return nvcc


def own_gpus() -> list[int]:
    """Their compute capabilities."""
    query = "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
    found = re.findall(r"(?m)^(\d+)\.(\d)$", subprocess.getoutput(query))
    return sorted({int(major + minor) for major, minor in found})


def architectures(known: Sequence[int], gpus: Sequence[int]) -> list[str]:
    """Of those that nvcc knows. The last also gets PTX, which a driver compiles for later GPUs."""
    if gpus and gpus[0] < _VOLTA:
        sys.exit(
            f"This machine has a GPU older than Volta (sm_{gpus[0]}). Set CUDAARCHS, {_OR_OFF}."
        )
    if gpus and gpus[0] < min(known):
        sys.exit(f"This nvcc no longer compiles for this machine's sm_{gpus[0]}: use CUDA 12's.")
    nearest = {max(one for one in known if one <= gpu) for gpu in gpus}
    *earlier, last = sorted(nearest or set(_FAMILIES) & set(known))
    return [*(f"{one}-real" for one in earlier), str(last)]


def main() -> None:
    paddle = find_paddle()
    facts = runpy.run_path(str(paddle / "version/__init__.py"))
    asked = os.environ.get("PADDLE_EXT_CUDA", "").upper()
    if asked not in ("", "ON", "OFF", "1", "0"):
        sys.exit(f"PADDLE_EXT_CUDA must be ON or OFF, but is {asked!r}.")
    found = {"paddle_dir": str(paddle), "paddle_version": facts["full_version"]}
    if asked in ("OFF", "0"):
        found["cuda"] = "off, as PADDLE_EXT_CUDA asked"
    elif not asked and facts["cuda_version"] == "False":
        found["cuda"] = "off, since the Paddle that it was built against has no CUDA"
    else:
        found["nvcc"] = find_nvcc()
        listed = subprocess.check_output([found["nvcc"], "--list-gpu-code"], text=True)
        known = [int(one) for one in re.findall(r"sm_(\d+)", listed)]
        given = os.environ.get("CUDAARCHS")
        found["architectures"] = given or ";".join(architectures(known, own_gpus()))
    for name, value in found.items():
        print(f"set({name} [=[{value}]=])")


if __name__ == "__main__":
    main()
