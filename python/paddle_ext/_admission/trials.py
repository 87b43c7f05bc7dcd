"""One small run of each op on the CPU, against what its formula gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import devices, modes, storage
from paddle_ext._paddle.modes import Array, Tensor

# An op's name, what it has given, and what it should have.
Outcomes = Iterator[tuple[str, Any, Any]]
_SIDE, _RATE = 256, 0.5
_X, _GRAD = np.random.default_rng(0).standard_normal((2, 2, _SIDE), np.float32)


def failures() -> list[str]:
    found = []
    with modes.eagerly(), devices.on(paddle.CPUPlace()), paddle.no_grad():
        for trial in (_updates, _passes, _tiles, _side_information, _exchange):
            try:
                found += _wrong(trial)
            except Exception as error:
                found.append(f"a small run of the ops raises {error!r}")
    return list(dict.fromkeys(found))


def _wrong(trial: Callable[[], Outcomes]) -> list[str]:
    return [
        f"{op} gives wrong values"
        for op, found, wanted in trial()
        if not np.allclose(np.asarray(found, float), wanted, 1e-3, 1e-4)
    ]


def _of(values: Any, dtype: str = "float32") -> Tensor:
    return storage.upload(np.array(values, dtype))


def _zeros(*shape: int, dtype: str = "float32") -> Tensor:
    return storage.scratch(shape or _X.shape, dtype)


def _adams_state() -> dict[str, Any]:
    powers = {"beta1_pow": [_of([0.9])], "beta2_pow": [_of([0.999])]}
    return {"moment1": [_zeros()], "moment2": [_zeros()], **powers}


def _updates() -> Outcomes:
    """Adam's first direction is the gradient's sign."""
    given: dict[str, Any] = {"grad": [_of(_GRAD)], "learning_rate": _of([_RATE])}
    state: dict[str, Any] = {
        "d": [_zeros()],
        "y": [_zeros(1, *_X.shape)],
        "m": [_zeros(1, dtype="int64")],
    }
    _ops.asgd_(param=[x := _of(_X)], **given, **state)
    yield "asgd_", x, _X - _RATE * _GRAD
    _ops.adam_(param=[x := _of(_X)], **given | _adams_state())
    yield "adam_", x, _X - _RATE * np.sign(_GRAD)


def _passes() -> Outcomes:
    _ops.check_range_(grad=[_of(_GRAD)], found=(found := _zeros(1, dtype="bool")), limit=1.0)
    yield "check_range_", found, True
    _ops.count_step_(counters=(counts := _zeros(3, dtype="int64")), skip_update=found, warn_every=0)
    yield "count_step_", counts, [0, 1, 1]
    _ops.summarise_(x=[_of(_X)], table=(table := _zeros(1, 6, dtype="float64")), row=[0])
    yield "summarise_", table, [_X.max(), _X.min(), np.square(_X).sum(), 0, 0, 0]
    _ops.rescale_(x=[x := _of(_X)], factor=_of([3]))
    yield "rescale_", x, 3 * _X
    _ops.difference_(x=[x], y=[_of(_X)], gap=[gap := _zeros()])
    yield "difference_", gap, 2 * _X
    marks, counts = [_zeros(_X.size // 32, dtype="int32")], _zeros(2, dtype="int64")
    _ops.mark_nonzero_(x=[_of(_GRAD > 0)], marks=marks, counts=counts)
    yield "mark_nonzero_", counts, [np.sum(_GRAD > 0), np.sum(_GRAD <= 0)]
    _ops.keep_marked_(x=[x := _of(_X)], marks=marks)
    yield "keep_marked_", x, _X * (_GRAD > 0)
    room = {"sums": _zeros(64), "workspace": _zeros(64), "key": _zeros(1, dtype="int64")}
    _ops.fingerprint_(x=[_of(_X[0, :64])], **room, limit=0.0)
    yield "fingerprint_", np.sort(abs(room["sums"].numpy())), np.sort(abs(_X[0, :64]))


def _tiles() -> Outcomes:
    """The diagonal, which is left out, lies beyond this tile."""
    rows, columns = (np.logaddexp.reduce(_X, axis) for axis in (1, 0))
    totals = [_of(np.full(size, -np.inf), "float64") for size in _X.shape]
    _ops.fold_tile_(logits=_of(_X), row_totals=totals[0], column_totals=totals[1], diagonal=_SIDE)
    yield "fold_tile_", paddle.concat(totals), np.append(rows, columns)
    given = {"row_totals": _of(rows), "column_totals": _of(columns)}
    _ops.weigh_tile_(logits=(tile := _of(_X)), diagonal=_SIDE, **given)
    yield "weigh_tile_", tile, np.exp(_X - rows[:, None]) + np.exp(_X - columns)


def _places() -> dict[str, Any]:
    return {"step": [_zeros(1, dtype="int64")], "first_slot": [0]}


def _side_information() -> Outcomes:
    """Of a vocabulary matrix with a single element, whose sketch is exact."""
    grad, size = np.zeros_like(_X), 128 + 2 + 2 * _SIDE
    grad[0, 0] = 16
    given = _places()
    given |= {"index": [0], "columns": [_SIDE], "unit_offset": [128], "first_token": [0]}
    own, both = _zeros(size, dtype="uint8"), _zeros(size, dtype="uint8")
    _ops.measure_(grad=[_of(grad)], side_info=own, workspace=_zeros(1024), **given)
    # The code of 1.
    yield "measure_", own.numpy()[128:130], [128, 0]
    _ops.combine_(received=paddle.concat([own, own]), side_info=both, sketch_bytes=128)
    yield "combine_", both.numpy()[128:], own.numpy()[128:]
    _ops.sketch_norm_(side_info=both, true_norm=(norm := _zeros(1)), ranks=2)
    yield "sketch_norm_", norm, 16
    squares = _of(np.full(_SIDE, 32**2))
    _ops.token_rho_(token_squares=squares, side_info=both, true_norm=norm, numel=[_X.size], **given)
    yield "token_rho_", squares.numpy()[0], 16 / 32


def _exchange() -> Outcomes:
    """What a packet decodes to must be what was encoded, less the residual."""
    shard: dict[str, Any] = {"numel": [_X.size], "first_shard": 0, "world_size": 1}

    def room(bits: int) -> dict[str, Any]:
        return {"bits": bits, "packets": _zeros(1, 2, 32 * bits + 2, dtype="uint8")}

    def left(residual: Tensor) -> Array:
        return residual.numpy().reshape(_X.shape)

    for bits, sgd in ((2, _ops.ternary_sgd_), (1, _ops.binary_sgd_)):
        _ops.encode_(
            grad=[_of(_GRAD)], residual=[lost := _zeros()], **(sent := room(bits)), **_places()
        )
        yield "encode_", 0 < np.linalg.norm(lost) < np.linalg.norm(_GRAD), True
        _ops.decode_(grad=[decoded := _zeros()], **sent, **shard, **_places())
        yield "decode_", decoded, (mean := _GRAD - left(lost))
        rate: dict[str, Any] = {"learning_rate": _of([_RATE])}
        state = {"packets": sent["packets"], "velocity": [_zeros()]}
        sgd(param=[x := _of(_X)], momentum=0.0, **state, **rate, **_places())
        yield sgd.__name__, x, _X - _RATE * mean
    # Its epsilon keeps the direction of a decoded 0 from being a toss-up.
    direction = mean / (abs(mean) + 0.1)
    _ops.decode_adamw_(
        param=[x := _of(_X)], epsilon=0.1, **_adams_state(), **sent, **rate, **_places()
    )
    yield "decode_adamw_", x, _X - _RATE * direction
    owner = {"received": sent["packets"], **shard}
    _ops.reduce_(residual=[lost := _zeros()], **owner, **(down := room(1)), **_places())
    _ops.decode_(grad=[decoded], reduced=True, **down, **shard, **_places())
    yield "reduce_", decoded, mean - left(lost)
    moments: dict[str, Any] = {"moment1": [_zeros()], "moment2": [_zeros()], "epsilon": 0.1}
    _ops.reduce_adam_(residual=[lost := _zeros()], **moments, **owner, **down, **_places())
    yield "reduce_adam_", moments["moment1"][0], mean / 10
    _ops.decode_descend_(param=[x := _of(_X)], **down, **rate, **_places())
    yield "decode_descend_", x, _X - _RATE * (direction - left(lost))
