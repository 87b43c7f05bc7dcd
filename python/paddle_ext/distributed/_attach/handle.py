"""What `compress` returns."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._attach import memory
from paddle_ext.distributed._attach.attachment import Attachment
from paddle_ext.distributed._exchange import checkpoints, migrations, weights
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.checkpoints import CONSOLIDATED, LAYOUT, Layout
from paddle_ext.distributed._exchange.marks import words_of
from paddle_ext.distributed._ranks.stats import Stats
from paddle_ext.distributed._wire.codec import DENSE
from paddle_ext.distributed._wire.ownership import DOWN


class GradientExchange:
    """Averages the ranks' gradients in compressed form. :func:`compress` makes one.

    It is also a context manager, which calls :meth:`close` at its end.

    Examples:
        >>> import paddle
        >>> from paddle_ext.distributed import compress
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        >>> with compress(model, optimizer) as exchange:
        ...     model(paddle.randn([8, 4])).square().mean().backward()
        ...     optimizer.step()
        >>> exchange.stats.bytes_sent  # one process has no one to send to
        0
    """

    _attachment: Attachment
    _averager: Averager

    def __init__(self) -> None:
        raise TypeError("Call paddle_ext.distributed.compress to make a GradientExchange.")

    @property
    def stats(self) -> Stats:
        """This rank's steps, traffic and time since the exchange was made."""
        return self._averager.counters.stats()

    def close(self) -> None:
        """Brings the dense all-reduce back, and frees the residuals. Every rank must call it."""
        self._attachment.close()

    def __enter__(self) -> GradientExchange:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals. A job that does not save them loses about one step's gradient."""
        result = {LAYOUT: self._averager.planner.layout().stored()}
        for number, param in self._params().items():
            state = self._state_of(param)
            result |= {f"{number}.{name}": tensor for name, tensor in state.items()}
        return result | self._memory()

    def consolidated_state_dict(self) -> dict[str, Any]:
        """All ranks' residuals, merged, which load at any world size. Every rank must call it."""
        averager, result = self._averager, {LAYOUT: CONSOLIDATED.stored()}
        if averager.options.is_sharded:
            raise NotImplementedError(
                "A sharded job's residuals can't be merged. Let each rank save its own "
                "state_dict(), as it does the optimizer's."
            )
        for number, param in self._params().items():
            if state := self._state_of(param):
                placement = averager.planner.placement(param)
                wholes = checkpoints.consolidated(
                    averager.replicas, placement, state, placement.residuals()
                )
                result[f"{number}.step"] = state["step"].clone()
                result |= {f"{number}.{k}": storage.from_host(whole) for k, whole in wholes.items()}
        return result | self._memory()

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        """A job that has chosen to go on densely has nothing, and may resume with fewer bits."""
        residuals = self._averager.residuals
        if self._attachment.members.owner(id(param)).encoding.codec == DENSE:
            return {}
        # A careful exchange may have freed some.
        residuals.fit(filter(residuals.of, [param]), self._averager.planner.placement)
        return residuals.unscaled(param) | self._averager.weights.state_of(param)

    def _memory(self) -> dict[str, Any]:
        params, marks = self._params(), self._averager.zeros.agreed
        if not any(map(self._averager.residuals.of, params.values())):
            return {}
        watched = [number for number, param in params.items() if id(param) in marks]
        arrays = {f"{number}.marks": marks[id(params[number])] for number in watched}
        arrays[memory.KEY] = memory.stored(self._attachment.members.all, params, watched)
        return {key: storage.from_host(array) for key, array in arrays.items()}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict`` or a ``consolidated_state_dict``, whole or not at all.

        A ``state_dict`` that is another rank's, or from a job of another size, gives a warning, and
        the residuals start from zero.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but is {type(state_dict)}.")
        if LAYOUT not in state_dict:
            raise ValueError(f"The checkpoint lacks the key {LAYOUT!r}.")
        planner, residuals = self._averager.planner, self._averager.residuals
        params = self._params()
        theirs, states = Layout.read(state_dict, LAYOUT), {}
        is_whole = theirs.loads_whole_in(planner.layout())
        # Under sharding, another job has cut the parameters into other parts.
        is_ours = theirs.matches(planner.layout()) or not self._averager.options.is_sharded
        names = _names_by_number(state_dict) if is_ours else {}
        for number in names:
            if number not in params:
                raise ValueError(
                    f"The checkpoint has state for parameter {number!r}, but this exchange has "
                    f"{len(params)} parameters."
                )
            read = functools.partial(_read, state_dict, number)
            states[number] = {"step": read("step", (1,), "int64")}
            if is_whole and not migrations.was_sent_exactly(
                self._averager.options.is_sharded, names[number]
            ):
                placement, has_down = planner.placement(params[number]), DOWN in names[number]
                owed = checkpoints.saved_residuals(read, has_down, placement, theirs, False)
                states[number] |= checkpoints.held(owed, placement, theirs)
        unsent = {
            number: weights.saved_state(
                params[number], functools.partial(_read, state_dict, number), names[number]
            )
            for number in (states if self._averager.options.is_sharded else ())
        }
        members = self._attachment.members.all
        learnt, watched = memory.without(len(members), bool(states)), list[str]()
        if states and migrations.has_memory(theirs.format_version):
            learnt, watched = memory.read(_entry(state_dict, memory.KEY), len(members), params)
        marks = {
            number: _read(state_dict, number, "marks", (words_of(params[number]),), "int32")
            for number in states.keys() & watched
        }
        if (states and not is_whole) or not is_ours:
            checkpoints.warn_of_other_ranks()
        self._averager.forget(list(params.values()))
        residuals.fit(map(params.__getitem__, states), planner.placement)
        for number, state in states.items():
            for name, value in state.items():
                held = residuals.of(params[number])[name]
                paddle.assign(storage.upload(np.asarray(value)).astype(held.dtype), held)
            self._averager.zeros.load(params[number], marks.get(number))
            self._averager.weights.load(params[number], unsent.get(number, {}))
        for member, (precision, passes) in zip(members, learnt, strict=True):
            member.precision, member.passes = precision, passes
        self._attachment.has_just_loaded = True

    def _params(self) -> dict[str, Tensor]:
        """Their state is up to date afterwards."""
        for member in self._attachment.members.all:
            member.settle()
        return {str(i): param for i, param in enumerate(self._averager.source.params())}


def handle_of(attachment: Attachment) -> GradientExchange:
    handle = object.__new__(GradientExchange)
    vars(handle).update(_attachment=attachment, _averager=attachment.averager)
    return handle


def _names_by_number(state_dict: Mapping[str, Any]) -> dict[str, set[str]]:
    """The names of each parameter's entries."""
    names: dict[str, set[str]] = {}
    for key in state_dict.keys() - {LAYOUT, memory.KEY}:
        number, _, name = str(key).partition(".")
        names.setdefault(number, set()).add(name)
    return names


def _entry(state_dict: Mapping[str, Any], key: str) -> Array:
    if key not in state_dict:
        raise ValueError(f"The checkpoint lacks the key {key!r}.")
    return np.asarray(state_dict[key])


def _read(
    state_dict: Mapping[str, Any],
    number: str,
    name: str,
    shape: tuple[int, ...],
    dtype: str = "float32",
) -> Array:
    value = _entry(state_dict, key := f"{number}.{name}")
    if (value.shape, str(value.dtype)) != (shape, dtype):
        raise ValueError(
            f"The checkpoint's {key!r} is {value.dtype}{list(value.shape)}, but this exchange "
            f"needs {dtype}{list(shape)}."
        )
    return value
