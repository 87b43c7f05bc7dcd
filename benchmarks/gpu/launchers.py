"""Builds the launchers into a library, and calls them on any object that has an address."""

from __future__ import annotations

import ctypes
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu import structs

ROOT = Path(__file__).parents[2]
KERNELS = sorted((ROOT / "phi_kernels").glob("*/*.cu"))
COMMON = ["-std=c++17", f"-I{ROOT}"]
HOST = ["c++", *COMMON, "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi"]
# Without contraction the GPU rounds as the CPU does.
NVCC = ["nvcc", *COMMON, "-O3", "-fmad=false", "-lineinfo", "-Xcompiler=-fPIC"]


def build(folder: Path, compiler: Sequence[str], linker: Sequence[str]) -> Launchers:
    bindings = Path(__file__).with_name("bindings.cc")
    commands = dict.fromkeys(KERNELS, compiler) | {bindings: [*HOST, "-DPADDLE_EXT_LANES=4"]}
    objects = [str(folder / f"{source.stem}.o") for source in commands]
    with ThreadPoolExecutor() as pool:
        runs = [
            [*command, "-c", str(source), "-o", out]
            for (source, command), out in zip(commands.items(), objects, strict=True)
        ]
        list(pool.map(subprocess.check_call, runs))
    subprocess.check_call([*linker, "-shared", *objects, "-o", str(folder / "launchers.so")])
    return Launchers(ctypes.CDLL(str(folder / "launchers.so")))


def build_for_this_gpu(folder: Path) -> Launchers:
    return build(folder, [*NVCC, "-arch=native"], ["nvcc", "-arch=native"])


@dataclass(frozen=True)
class Buffer:
    address: int
    # A NumPy name, or "bfloat16".
    dtype: str
    # Keeps the memory alive.
    owner: Any = None


def _record(dtype: Any, value: Any) -> Any:
    """What is left out is zero. A Buffer stands for a pointer or an Array."""
    if isinstance(value, Buffer):
        return (value.address, structs.DTYPES.index(value.dtype)) if dtype.names else value.address
    if not dtype.names:
        return value or 0
    if unknown := set(value or ()) - set(dtype.names):
        raise KeyError(f"{unknown} is not among {dtype.names}.")
    return tuple(_record(dtype[name], (value or {}).get(name)) for name in dtype.names)


class Launchers:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def prepare(
        self,
        op: str,
        tensors: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        *,
        double: bool = False,
        stream: int = 0,
    ) -> Callable[[], None]:
        """Lays the tables out once, and returns the launch."""
        tensor_type, options_type = structs.of(op, np.float64 if double else np.float32)
        table = np.array([_record(tensor_type, tensor) for tensor in tensors], tensor_type)
        packed = np.array([_record(options_type, options)], options_type)
        sizes = [tensor_type.itemsize, options_type.itemsize]
        request = (ctypes.c_int64 * 6)(
            table.ctypes.data, len(table), packed.ctypes.data, *sizes, stream
        )
        function = getattr(self._library, f"{op}_{'double' if double else 'float'}")
        function.restype = ctypes.c_char_p

        def launch(keep_alive: Any = (table, packed, tensors, options)) -> None:
            if error := function(request):
                raise RuntimeError(error.decode())

        return launch
