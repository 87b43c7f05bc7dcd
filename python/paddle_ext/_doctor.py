"""Print the versions, instruction set, threads and devices in use."""

import argparse
import platform
from importlib.metadata import version

import paddle

from paddle_ext import _built_against, _library


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(_: argparse.Namespace) -> None:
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
    _show("devices", ", ".join(["cpu", *paddle.device.get_available_device()]))
    registered = paddle.base.core._get_registered_phi_kernels()
    kernels = [keys for name, keys in registered.items() if name.startswith("paddle_ext_")]
    backends = sorted({b for b in ("cpu", "gpu") for keys in kernels if b in str(keys).lower()})
    _show("kernels", f"{len(kernels)} in PHI's registry, for {' and '.join(backends)}")


def _show(name: str, value: str) -> None:
    print(f"{name:16} {value}", flush=True)
