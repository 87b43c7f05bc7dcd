"""Print the versions, instruction set, threads and devices in use."""

import argparse
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version

import paddle
import paddle.distributed as dist

from paddle_ext import _built_against, _library
from paddle_ext._commands.self_test import report
from paddle_ext._paddle import ops, support


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="check every op on the GPU against the CPU, and under the launcher the exchange too",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    # Before the checks too, in case one ends the process.
    for fact in _facts():
        _show(*fact)
    if not args.self_test:
        return
    found = report.run(_show)
    print("\nPaste this into a bug report:\n```text")
    for fact in _facts():
        _show(*fact)
    if dist.is_initialized():
        _show("ranks", f"{dist.get_world_size()}, on {dist.get_group(0).backend}")
    _show("passed", f"{found.passed} of {found.passed + len(found.failed)} checks")
    for outcome, lines in (("FAILED", found.failed), ("not checked", found.not_checked)):
        for line in lines:
            _show(outcome, line)
    print("```", flush=True)
    if found.failed:
        sys.exit(f"paddle-ext: {len(found.failed)} check(s) failed. Don't train with this install.")


def _facts() -> Iterator[tuple[str, str]]:
    built = _built_against.PADDLE_VERSION
    yield "paddle-ext", f"{version('paddle-ext')}, built against Paddle {built}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    cuda = f", for CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else ""
    yield "Paddle", paddle.__version__ + cuda
    yield "NumPy", version("numpy")
    choices = ", ".join(_library.INSTRUCTION_SETS)
    yield "instruction set", f"{_library.INSTRUCTION_SET} (PADDLE_EXT_ISA picks from {choices})"
    yield "threads", f"{_library.THREADS} (OMP_NUM_THREADS changes that)"
    needs_cuda = paddle.is_compiled_with_cuda() and not _built_against.CUDA.startswith("on")
    is_mendable = needs_cuda and not paddle.is_compiled_with_rocm()
    yield "CUDA build", _built_against.CUDA + f". {support.REBUILD}" * is_mendable
    gpus = range(paddle.device.cuda.device_count())
    names = (f"gpu:{i} ({paddle.device.cuda.get_device_name(i)})" for i in gpus)
    yield "devices", ", ".join(["cpu", *names])
    registered = ops.registered_kernels()
    kernels = [keys for name, keys in registered.items() if name.startswith("paddle_ext_")]
    backends = sorted({b for b in ("cpu", "gpu") for keys in kernels if b in str(keys).lower()})
    yield "kernels", f"{len(kernels)} in PHI's registry, for {' and '.join(backends)}"


def _show(name: str, value: str) -> None:
    print(f"{name:16} {value}", flush=True)
