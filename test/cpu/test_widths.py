"""The loops without Paddle, at 4 and 16 lanes, so that AVX-512's is tested on any CPU."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def digest(lanes, folder):
    flags = ["-std=c++17", "-O0", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi"]
    flags += [
        f"-I{ROOT}",
        f"-I{folder}",
        "-DPADDLE_EXT_LOOPS=kLoops",
        f"-DPADDLE_EXT_LANES={lanes}",
    ]
    sources = [ROOT / "test/cpu/digest.cc", folder / "loop_table.cc"]
    subprocess.run(["c++", *flags, *sources, "-o", folder / "digest"], check=True)
    return subprocess.check_output([folder / "digest"], text=True)


def test_the_narrowest_and_the_widest_vectors_give_the_same_bits(tmp_path):
    subprocess.run([sys.executable, "-m", "codegen", "ops.yaml", tmp_path], cwd=ROOT, check=True)
    assert digest(4, tmp_path) == digest(16, tmp_path)
