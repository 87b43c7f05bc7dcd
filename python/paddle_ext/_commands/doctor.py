"""Print the versions, instruction set, threads and devices in use."""

import argparse
import itertools
import platform
import sys
from importlib.metadata import version

import paddle

from paddle_ext import _built_against, _library
from paddle_ext._commands import self_test


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="check every op on the GPU against the CPU, and under the launcher the exchange too",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    _show(
        "paddle-ext",
        f"{version('paddle-ext')}, built against Paddle {_built_against.PADDLE_VERSION}",
    )
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("Paddle", paddle.__version__)
    _show("NumPy", version("numpy"))
    choices = ", ".join(_library.INSTRUCTION_SETS)
    _show("instruction set", f"{_library.INSTRUCTION_SET} (PADDLE_EXT_ISA picks from {choices})")
    _show("threads", f"{_library.THREADS} (set by OMP_NUM_THREADS)")
    _show("CUDA build", _built_against.CUDA)
    _show("devices", ", ".join(["cpu", *paddle.device.get_available_device()]))
    registered = paddle.base.core._get_registered_phi_kernels()
    kernels = [keys for name, keys in registered.items() if name.startswith("paddle_ext_")]
    backends = sorted({b for b in ("cpu", "gpu") for keys in kernels if b in str(keys).lower()})
    _show("kernels", f"{len(kernels)} in PHI's registry, for {' and '.join(backends)}")
    if args.self_test:
        _run_self_test()


def _run_self_test() -> None:
    checks = []
    if paddle.get_device().startswith("gpu"):
        checks.append(self_test.kernels(paddle.get_device()))
    else:
        _show("not checked", "the GPU kernels, since Paddle sees no GPU")
    if paddle.distributed.get_world_size() > 1:
        checks.append(self_test.exchange())
    else:
        _show("not checked", "the exchange, which needs python -m paddle.distributed.launch")
    failed = 0
    for name, passed in itertools.chain(*checks):
        _show("ok" if passed else "FAILED", name)
        failed += not passed
    if failed:
        sys.exit(f"paddle-ext: {failed} check(s) failed. Don't train with this install.")


def _show(name: str, value: str) -> None:
    print(f"{name:16} {value}", flush=True)
