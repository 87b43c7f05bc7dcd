"""Loads the compiled library into Paddle, and chooses its instruction set and threads."""

import ctypes
import itertools
import os
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext import _built_against

PATH = Path(_built_against.__file__).with_name("libpaddle_ext.so")

# Importing Paddle looks for a compiler cache, though nothing is being compiled.
warnings.filterwarnings("ignore", "No ccache found")
try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ImportError(
        f"paddle-ext needs PaddlePaddle: pip install paddlepaddle=={_built_against.PADDLE_VERSION}"
        " (or paddlepaddle-gpu)."
    ) from None

from paddle_ext._paddle import modes, versions  # noqa: E402 - it needs Paddle

# The values of Status in glue/guarded.h.
_DONE, _NOT_CONTIGUOUS, _INVALID_ARGUMENT = range(3)
# What comes before the paddle::Tensor in a Python tensor.
_HEADER = object.__basicsize__
_INT, _POINTER = ctypes.c_int64, ctypes.c_void_p
# The functions that return a Status, and their arguments.
_GUARDED = {
    "call": (_INT, ctypes.c_char_p, _INT),
    "check_layout": (_POINTER, _INT, ctypes.c_char_p, _INT, _INT, _POINTER),
    "describe": (ctypes.c_char_p, _INT, _INT, _POINTER),
    "digest": (ctypes.c_char_p, _INT, _INT, _POINTER),
    "narrow": (_POINTER, _INT, _POINTER, _INT),
    "release_group": (_INT, _INT),
    "set_gloo_timeout": (_INT, _INT),
    "share": (_POINTER, _POINTER),
}


def _open() -> ctypes.CDLL:
    built, found = _built_against.PADDLE_VERSION, paddle.__version__
    versions.check_supported()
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
    library.paddle_ext_instruction_set.restype = ctypes.c_char_p
    library.paddle_ext_last_error.restype = ctypes.c_char_p
    for name, arguments in _GUARDED.items():
        getattr(library, f"paddle_ext_{name}").argtypes = arguments
    return library


def _check(status: int) -> None:
    if status > _NOT_CONTIGUOUS:
        message = _library.paddle_ext_last_error().decode(errors="replace")
        raise (ValueError if status == _INVALID_ARGUMENT else RuntimeError)(message)


def _check_layout() -> None:
    """Every op in dynamic mode reads Python tensors as C++ ones, which Paddle does not promise."""
    # Made this way, it needs no GPU's context, and no guard of the script's has a say.
    with modes.eagerly_on_this_thread():
        probe = paddle.Tensor(np.ones((2, 3), np.float32), paddle.CPUPlace(), False, False, "probe")
    room = paddle.Tensor.__basicsize__ - _HEADER
    try:
        _check(
            _library.paddle_ext_check_layout(
                id(probe) + _HEADER, room, b"probe", *probe.shape, probe.data_ptr()
            )
        )
    except (ValueError, RuntimeError) as error:
        raise ImportError(
            f"This build of Paddle {paddle.__version__} lays out its tensors in a way that "
            "paddle-ext does not know. Reinstall paddle-ext with pip install --no-build-isolation, "
            "or use a released build of Paddle."
        ) from error


_library = _open()
_check_layout()
paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(PATH))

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


def call(op_index: int, words: bytes) -> bool:
    """Returns False, having changed nothing, if a tensor is not contiguous."""
    _check(status := _library.paddle_ext_call(op_index, words, _HEADER))
    return bool(status == _DONE)


Callback = ctypes.CFUNCTYPE(
    None,
    ctypes.c_char_p,
    *(ctypes.POINTER(_INT), _INT),
    *(ctypes.POINTER(_POINTER), _INT),
    *(_POINTER, _INT),
)


def call_back(callback: Any) -> None:
    _library.paddle_ext_call_back(callback)


def shared_tensor(address: int) -> Any:
    """A Python tensor on the memory of a running program's."""
    tensor = paddle.to_tensor(0, place=paddle.CPUPlace())
    _check(_library.paddle_ext_share(id(tensor) + _HEADER, address))
    return tensor


def describe(addresses: bytes) -> Any:
    rows = np.zeros((len(addresses) // 8, 6), np.int64)
    _check(_library.paddle_ext_describe(addresses, len(rows), _HEADER, rows.ctypes.data))
    return rows


def digest(addresses: bytes) -> int:
    found = ctypes.c_uint64()
    _check(_library.paddle_ext_digest(addresses, len(addresses) // 8, _HEADER, ctypes.byref(found)))
    return found.value


def narrow(tensor: Any, first: int, shape: Sequence[int]) -> None:
    sizes = struct.pack(f"{len(shape)}q", *shape)
    _check(_library.paddle_ext_narrow(id(tensor) + _HEADER, first, sizes, len(shape)))


def set_gloo_timeout(group_id: int, seconds: int) -> None:
    _check(_library.paddle_ext_set_gloo_timeout(group_id, seconds))


def release_group(group_id: int, on_gloo: bool) -> None:
    _check(_library.paddle_ext_release_group(group_id, on_gloo))
