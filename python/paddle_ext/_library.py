"""Loads the compiled library into Paddle, and chooses its instruction set and threads."""

import ctypes
import itertools
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_ext import _built_against

PATH = Path(_built_against.__file__).with_name("libpaddle_ext.so")

try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ImportError(
        f"paddle-ext needs PaddlePaddle: pip install paddlepaddle=={_built_against.PADDLE_VERSION}"
        " (or paddlepaddle-gpu)."
    ) from None

from paddle_ext._paddle import versions  # noqa: E402 - it needs Paddle


def _load() -> ctypes.CDLL:
    built, found = _built_against.PADDLE_VERSION, paddle.__version__
    mismatch = ImportError(
        f"paddle-ext was built for Paddle {built} and can't run on Paddle {found}: install "
        f"paddlepaddle=={built}, or reinstall paddle-ext with pip install --no-build-isolation."
    )
    if not versions.can_load(built):
        raise mismatch
    try:
        library = ctypes.CDLL(str(PATH), os.RTLD_NOW)
    except OSError as error:
        raise mismatch from error
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(PATH))
    library.paddle_ext_instruction_set.restype = ctypes.c_char_p
    library.paddle_ext_set_gloo_timeout.argtypes = (ctypes.c_int64, ctypes.c_int64)
    library.paddle_ext_set_gloo_timeout.restype = None
    library.paddle_ext_release_group.argtypes = (ctypes.c_int64, ctypes.c_bool)
    library.paddle_ext_release_group.restype = None
    library.paddle_ext_call.argtypes = (ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
    library.paddle_ext_share.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    library.paddle_ext_narrow.argtypes = (ctypes.c_void_p, ctypes.c_int64) * 2
    library.paddle_ext_waiting_group.restype = ctypes.c_int64
    library.paddle_ext_collectives.restype = ctypes.c_int64
    library.paddle_ext_digest.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    library.paddle_ext_digest.restype = ctypes.c_uint64
    library.paddle_ext_last_error.restype = ctypes.c_char_p
    return library


_library = _load()

INSTRUCTION_SETS: list[str] = [
    name.decode()
    for name in itertools.takewhile(
        bool, map(_library.paddle_ext_instruction_set, itertools.count())
    )
]
INSTRUCTION_SET = os.environ.get("PADDLE_EXT_ISA", "").lower() or INSTRUCTION_SETS[0]
if INSTRUCTION_SET not in INSTRUCTION_SETS:
    raise ImportError(
        f"PADDLE_EXT_ISA is {INSTRUCTION_SET!r}, but this CPU has {', '.join(INSTRUCTION_SETS)}."
    )
# Importing Paddle has set the variable to a whole number, 1 by default.
THREADS = max(1, int(os.environ.get("OMP_NUM_THREADS", "1")))
_library.paddle_ext_configure(INSTRUCTION_SETS.index(INSTRUCTION_SET), THREADS)


def call(op_index: int, words: bytes) -> tuple[int, str]:
    """The status, and for an error its message."""
    status = _library.paddle_ext_call(op_index, words, object.__basicsize__)
    return status, _library.paddle_ext_last_error().decode(errors="replace") if status else ""


Listener = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, ctypes.POINTER(ctypes.c_void_p))


def listen(listener: Any) -> None:
    _library.paddle_ext_listen(listener)


Solver = ctypes.CFUNCTYPE(
    None,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.c_void_p,
    ctypes.c_int64,
)


def solve_with(solver: Any) -> None:
    _library.paddle_ext_solve_with(solver)


def shared_tensor(address: int) -> Any:
    """A Python tensor on the memory of a running program's."""
    tensor = paddle.to_tensor(0, place=paddle.CPUPlace())
    _library.paddle_ext_share(id(tensor) + object.__basicsize__, address)
    return tensor


def digest(addresses: bytes) -> int:
    return int(_library.paddle_ext_digest(addresses, len(addresses) // 8, object.__basicsize__))


def narrow(tensor: Any, first: int, shape: Sequence[int]) -> None:
    sizes = struct.pack(f"{len(shape)}q", *shape)
    _library.paddle_ext_narrow(id(tensor) + object.__basicsize__, first, sizes, len(shape))


def program_collective() -> tuple[int, int] | None:
    """The group and the serial number of the Gloo collective that a program is in, if any."""
    group_id = _library.paddle_ext_waiting_group()
    return None if group_id < 0 else (group_id, _library.paddle_ext_collectives())


def set_gloo_timeout(group_id: int, seconds: int) -> None:
    _library.paddle_ext_set_gloo_timeout(group_id, seconds)


def release_group(group_id: int, on_gloo: bool) -> None:
    _library.paddle_ext_release_group(group_id, on_gloo)
