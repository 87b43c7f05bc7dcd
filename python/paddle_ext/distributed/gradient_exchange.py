"""The exchange in dynamic mode, as a stand-in for the all-reduce of gradients."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed.exchange import Exchange, Options, Source
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.placement import LAYOUT, OTHER_RANKS_RESIDUALS, RESIDUALS, Layout
from paddle_ext.distributed.stats import Stats
from paddle_ext.distributed.table import Table
from paddle_ext.distributed.transfer import Transfer


@dataclass(frozen=True)
class Average:
    # Those that any replica had a gradient for.
    params: Sequence[Tensor]
    skipped: bool
    # By a parameter's id: the norm of the true mean, and that of the decoded one.
    norms: dict[int, tuple[float, float]]

    @property
    def norm_ratios(self) -> dict[int, float]:
        return {
            key: true / decoded if decoded else 1.0 for key, (true, decoded) in self.norms.items()
        }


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

    _exchange: Exchange
    _source: Source
    # What `close` undoes.
    _cleanup: contextlib.ExitStack
    # By a parameter's id: its step count and residuals, and the loss scale that is in those.
    _states: dict[int, dict[str, Tensor]]
    _loss_scales: dict[int, float]
    # The parameters that have state, and their table.
    _table: tuple[TensorList, Table] | None

    def __init__(self) -> None:
        raise TypeError("Call paddle_ext.distributed.compress to make a GradientExchange.")

    @classmethod
    def _open(cls, source: Source, options: Options, rate_count: int) -> GradientExchange:
        """It connects to the other ranks when it is first used."""
        self = cls.__new__(cls)
        self._source, self._exchange = (
            source,
            Exchange(source, self._state_of, options, rate_count, will_close=True),
        )
        self._states, self._loss_scales, self._table = {}, {}, None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._exchange.close)
        return self

    @property
    def stats(self) -> Stats:
        """This rank's steps, traffic and time since the exchange was made."""
        return self._exchange.counters.stats()

    def close(self) -> None:
        """Brings the dense all-reduce back, and frees the residuals. Every rank must call it."""
        self._cleanup.close()
        self._states, self._table = {}, None

    def __enter__(self) -> GradientExchange:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals. A job that does not save them loses about one step's gradient."""
        result = {LAYOUT: paddle.to_tensor(np.array(self._exchange.layout(), np.int32))}
        for i, param in enumerate(self._source.params()):
            scale = self._loss_scales.get(id(param), 1.0)
            for name, tensor in self._state_of(param).items():
                result[f"{i}.{name}"] = (
                    tensor / scale if name in RESIDUALS and scale != 1 else tensor
                )
        return result

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a ``state_dict``, whole or not at all.

        One that is another rank's, or from a job of another size, gives a warning, and the
        residuals start from zero.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but is {type(state_dict)}.")
        if LAYOUT not in state_dict:
            raise ValueError(f"The checkpoint lacks the key {LAYOUT!r}.")
        is_ours = Layout.read(state_dict, LAYOUT) == self._exchange.layout()
        params = {str(i): param for i, param in enumerate(self._source.params())}
        states = {}
        for number in {str(key).partition(".")[0] for key in state_dict} - {LAYOUT}:
            if number not in params:
                raise ValueError(
                    f"The checkpoint has state for parameter {number!r}, but this exchange has "
                    f"{len(params)} parameters."
                )
            state = states[id(params[number])] = self._new_state(params[number])
            for name in state if is_ours else ["step"]:
                _load(state_dict, f"{number}.{name}", state[name])
        if states and not is_ours:
            warnings.warn(OTHER_RANKS_RESIDUALS, stacklevel=2)
        self._states, self._loss_scales, self._table = states, {}, None
        self._exchange.compare_again()

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        return self._states.get(id(param), {})

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        placement = self._exchange.placement(param)
        shapes = {name: placement.shape_of(name) for name in placement.residuals()}
        residuals = {name: paddle.zeros(shape, "float32") for name, shape in shapes.items()}
        return {"step": paddle.zeros([1], "int64"), **residuals}

    @paddle.no_grad()
    def _average(
        self,
        params: Sequence[Tensor],
        *,
        limit: float,
        sketch: bool = False,
        loss_scale: float = 1.0,
        found_inf: Any = None,
        rates: Sequence[float] = (),
    ) -> Average:
        """Collective. Replaces the parameters' gradients by the decoded mean, unless it skips."""
        params, own = modes.with_gradients({id(param): param for param in params}.values())
        with (
            _interrupts.held(),
            self._exchange.counters.timing("exchange"),
            modes.without_autocast(),
        ):
            grads = _plain(params, own)
            step = self._exchange.agree(params, grads, found_inf, limit, rates)
            with self._exchange.together():
                norms = (
                    {} if step.skipped else self._send(step.params, step.grads, sketch, loss_scale)
                )
            if step.grads.words != own.words:
                held = set(map(id, own))
                for param, grad in zip(step.params, step.grads, strict=True):
                    if id(grad) not in held:
                        modes.set_gradient(param, grad)
        return Average(step.params, step.skipped, norms)

    def _send(
        self, params: TensorList, grads: TensorList, sketch: bool, loss_scale: float
    ) -> dict[int, tuple[float, float]]:
        plan = self._exchange.plan(*self._rows(params), sketch)
        self._follow(params, loss_scale)
        side = plan.measure(grads, None)
        decoded_norms = []

        def stages(transfer: Transfer) -> Stages:
            packets = yield from transfer.travel(grads, side, None)
            decoded_norms.append(transfer.decode(packets, side, None, grads))

        plan.send(map(stages, plan.transfers))
        if side.true_norm is None:
            return {}
        # Each bucket has filled its own places in the table.
        norms = zip(side.true_norm.tolist(), paddle.add_n(decoded_norms).tolist(), strict=True)
        return dict(zip(map(id, params), norms, strict=True))

    def _rows(self, params: TensorList) -> tuple[Table, Index]:
        """Makes the state that is missing."""
        if self._table is None or (index := self._table[0].find(params)) is None:
            for param in params:
                if id(param) not in self._states:
                    self._states[id(param)] = self._new_state(param)
            members = TensorList(filter(self._state_of, self._source.params()))
            self._table = members, self._exchange.table(members)
            return self._rows(params)
        return self._table[1], index

    def _follow(self, params: Sequence[Tensor], loss_scale: float) -> None:
        """A residual is part of a gradient, so it must carry the same loss scale."""
        self._exchange.counters.loss_scale = loss_scale
        for key in map(id, params):
            if (before := self._loss_scales.get(key, 1.0)) != loss_scale:
                self._loss_scales[key] = loss_scale
                for name in self._states[key].keys() & set(RESIDUALS):
                    self._states[key][name].scale_(loss_scale / before)


def _plain(params: Sequence[Tensor], grads: Sequence[Tensor]) -> TensorList:
    """Dense and contiguous."""
    grads = modes.densified(params, grads, lambda _: False)
    if all(map(paddle.Tensor.is_contiguous, grads)):
        return TensorList.of(grads)
    return TensorList(grad if grad.is_contiguous() else grad.detach().clone() for grad in grads)


def _load(state_dict: Mapping[str, Any], key: str, tensor: Tensor) -> None:
    if key not in state_dict:
        raise ValueError(f"The checkpoint lacks the key {key!r}.")
    value, dtype = np.asarray(state_dict[key]), modes.dtype_of(tensor)
    if (value.shape, str(value.dtype)) != (tuple(tensor.shape), dtype):
        raise ValueError(
            f"The checkpoint's {key!r} is {value.dtype}{list(value.shape)}, but this exchange "
            f"needs {dtype}{list(tensor.shape)}."
        )
    modes.write(tensor, value)
