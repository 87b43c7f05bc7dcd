"""Our CUDA ops, each ready to launch on the same list of tensors."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.gpu import structs
from benchmarks.gpu.launchers import Buffer, Launchers

BATCH_NUM, OWNERS = 4, 8
BETAS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
DECAY = {"weight_decay": 0.01}
MOMENTUM = {"rule": {"mu": 0.9, "rescale_grad": 1}}


class Contender(NamedTuple):
    step: Callable[[], Any]
    # The bytes that it must move for each element.
    moved: float
    # The share of a copy's bandwidth that it should reach.
    target: float | None = None


def _buffer(tensor: Any) -> Buffer:
    return Buffer(tensor.data_ptr(), str(tensor.dtype).removeprefix("torch."), tensor)


def _filled(numel: int, value: float = 0, dtype: Any = torch.float32) -> Buffer:
    return _buffer(torch.full([numel], value, dtype=dtype, device="cuda"))


def _table(**columns: Any) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Model:
    """Tensors of more than 2,048 elements are matrices of this width."""

    def __init__(self, library: Launchers, sizes: list[int], width: int, dtype: str) -> None:
        self._prepare, self._sizes, self._dtype = library.prepare, sizes, getattr(torch, dtype)
        self._bytes = self._dtype.itemsize
        self._grads = self._random(self._dtype)
        self._weights = [
            {"param": param, "exact": param if dtype == "float32" else master}
            for param, master in zip(self._random(self._dtype), self._random(), strict=True)
        ]
        # A parameter is read and written, and so is its master weight.
        self._weight_bytes = 8 if dtype == "float32" else 12
        self._rate = {"learning_rate": _filled(1, 1e-3), "lr_scale": 1}
        *slots, self._slots = 0, *itertools.accumulate(-(-size // 256) for size in sizes)
        self._plain = _table(numel=sizes, first_slot=slots, step=self._scalars(0, torch.int64))
        self._in_units = [
            span | {"columns": width, "codes": _filled(width + size // width, 128, torch.uint8)}
            if size > 2048 and size % width == 0
            else span
            for span, size in zip(self._plain, sizes, strict=True)
        ]

    def _random(self, dtype: Any = torch.float32) -> list[Buffer]:
        return [_buffer(torch.randn(size, dtype=dtype, device="cuda")) for size in self._sizes]

    def _zeros(self, size_of: Callable[[int], int] = int, dtype: Any = torch.float32) -> Any:
        return [_filled(size_of(size), 0, dtype) for size in self._sizes]

    def _scalars(self, value: float, dtype: Any = torch.float32) -> list[Buffer]:
        return [_filled(1, value, dtype) for _ in self._sizes]

    def _moments(self) -> dict[str, list[Buffer]]:
        powers = {f"beta{i}_pow": self._scalars(0.9) for i in (1, 2)}
        return {"moment1": self._zeros(), "moment2": self._zeros(), **powers}

    def updates(self) -> dict[str, Contender]:
        common = {"weights": self._weights, "grad": self._grads, "numel": self._sizes}
        asgd = _table(
            **common,
            d=self._zeros(),
            y=self._zeros(lambda size: BATCH_NUM * size),
            m=self._scalars(0, torch.int64),
            batch_num=[BATCH_NUM] * len(self._sizes),
        )
        adam = _table(**common, **self._moments())
        momentum = _table(**common, velocity=self._zeros()), self._rate | MOMENTUM
        moved = self._bytes + self._weight_bytes + 16
        return {
            # A step also sums one in BATCH_NUM chunks afresh, from the other slots.
            "asgd_": Contender(self._prepare("asgd", asgd, self._rate), moved, 0.85),
            "adam_": Contender(
                self._prepare("adam", adam, self._rate | BETAS | DECAY), moved, 0.85
            ),
            "momentum_": Contender(self._prepare("plain_momentum", *momentum), moved - 8, 0.85),
        }

    def passes(self) -> dict[str, Contender]:
        sizes, read = self._sizes, self._bytes
        found = {"limit": 1e32, "found": _filled(1, 0, torch.bool)}
        rows = _table(x=self._grads, numel=sizes, row=self._zeros(lambda _: 9, torch.float64))
        bounds = {"bounds": _buffer(torch.tensor([-1.0, 0, 1], device="cuda")), "bound_count": 3}
        measured = _table(
            span=self._in_units,
            grad=self._grads,
            up_residual=self._random(),
            sketch=self._zeros(lambda _: 32),
            workspace=self._zeros(lambda size: size // 32 + 4096),
        )
        rescaled = _table(
            x=self._random(self._dtype),
            moment2=self._zeros(),
            factor=self._scalars(-1),
            root=self._scalars(0.5),
            numel=sizes,
        )
        gap = self._zeros(dtype=torch.bfloat16)
        gaps = _table(x=self._grads, y=self._random(self._dtype), out=gap, numel=sizes)
        launches: dict[str, tuple[Any, ...]] = {
            "check_range_": ("check", _table(grad=self._grads, numel=sizes), found, read),
            "summarise_": ("summary", rows, bounds, read),
            "measure_": ("measure", measured, {"world_size": 1}, read + 4),
            "rescale_": ("rescale", rescaled, {"gain": 1e-3}, 2 * read + 8),
            "difference_": ("difference", gaps, {}, 2 * read + 2),
        }
        return {
            name: Contender(self._prepare(*launch), moved)
            for name, (*launch, moved) in launches.items()
        }

    def tiles(self) -> dict[str, Contender]:
        numel = sum(self._sizes)
        side = max(math.isqrt(numel) // 256 * 256, 16)
        logits = _buffer(torch.randn(side**2, device="cuda"))
        tile, result = [{"logits": logits, "rows": side, "columns": side}], {}
        for op, dtype, moved in (("fold", torch.float64, 4), ("weigh", torch.float32, 8)):
            totals = {name: _filled(side, 9, dtype) for name in ("of_rows", "of_columns")}
            launch = self._prepare(op, tile, totals)
            result[f"{op}_tile_"] = Contender(launch, moved * side**2 / numel)
        return result

    def stages(self, codec: str) -> dict[str, Contender]:
        """encode_ comes first, and fills the packets that the others read."""
        width, length = structs.PACKET_BYTES[codec], -(-self._slots // OWNERS)
        wire, spans, weights = width / 256, self._in_units, self._weights

        def packets(shards: int) -> dict[str, Any]:
            data = _filled(shards * length * width, 0, torch.uint8)
            return {
                "data": data,
                "shards": shards,
                "length": length,
                "codec": structs.CODECS[codec],
            }

        sent = packets(OWNERS)
        arrival = {"arrival": {"packets": sent, "sources": 1}}
        apply = {"apply": self._rate | arrival}
        decoding = arrival | {"world_size": OWNERS}
        decoded = {"span": spans, "grad": self._zeros(dtype=self._dtype)}
        norms = {
            "norm": self._scalars(0),
            "squares": self._zeros(lambda size: size // 8192 + 1, torch.float64),
        }
        owned = _table(span=spans, residual=self._zeros(lambda size: size // OWNERS + 256))
        owner = {"received": sent, "packets": packets(1), "sources": OWNERS, "world_size": OWNERS}
        launches: dict[str, tuple[Any, ...]] = {
            "encode_": (
                "encode",
                _table(span=spans, grad=self._grads, residual=self._zeros()),
                {"packets": sent},
                self._bytes + 8,
            ),
            "decode_": ("decode", _table(**decoded), decoding, self._bytes),
            "decode_ with norms": ("decode", _table(**decoded, **norms), decoding, self._bytes),
            "the SGD update": (
                "momentum",
                _table(span=self._plain, weights=weights, velocity=self._zeros()),
                apply | MOMENTUM,
                self._weight_bytes + 8,
            ),
            "decode_adamw_": (
                "adamw",
                _table(span=spans, weights=weights, **self._moments()),
                apply | BETAS | DECAY,
                self._weight_bytes + 16,
            ),
            "decode_descend_": (
                "descent",
                _table(span=spans, weights=weights),
                apply | DECAY,
                self._weight_bytes,
            ),
        }
        result = {
            f"{name}, {codec}": Contender(self._prepare(*launch), moved + wire, 0.8)
            for name, (*launch, moved) in launches.items()
        }
        reduce = Contender(self._prepare("reduce", owned, owner), (8 + wire) / OWNERS + wire)
        return result | {f"reduce_ on one of {OWNERS} ranks, {codec}": reduce}

    def contenders(self) -> dict[str, Contender]:
        result = self.updates() | self.passes() | self.tiles()
        for codec in ("binary", "ternary", "4-bit"):
            result |= self.stages(codec)
        return result
