"""The exchange in dynamic mode, as a stand-in for the all-reduce of gradients."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import gradients, modes, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed.exchange import Exchange, Options, Source, Step
from paddle_ext.distributed.overlap import Arrived, Overlap
from paddle_ext.distributed.pipeline import Stages
from paddle_ext.distributed.placement import LAYOUT, OTHER_RANKS_RESIDUALS, RESIDUALS, Layout
from paddle_ext.distributed.plan import Measured
from paddle_ext.distributed.row_shares import RowShares
from paddle_ext.distributed.stats import Stats, Traffic
from paddle_ext.distributed.table import Table
from paddle_ext.distributed.transfer import Transfer


@dataclass(frozen=True)
class Average:
    # Those that any replica had a gradient for.
    params: Sequence[Tensor]
    skipped: bool
    # By a parameter's id: the norm of the true mean, and that of the decoded one.
    norms: dict[int, tuple[float, float]]
    # By a vocabulary matrix's id: each row's true squared norm over its decoded one.
    row_rhos: dict[int, Array] = field(default_factory=dict)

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
    _overlap: Overlap
    # What `close` undoes.
    _cleanup: contextlib.ExitStack
    # By a parameter's id: its step count and residuals, and the loss scale that is in those.
    _states: dict[int, dict[str, Tensor]]
    _loss_scales: dict[int, float]
    # The parameters that have state, and their table.
    _table: tuple[TensorList, Table] | None
    # What the last plan was for, and that plan.
    _planned: tuple[Any, Any] = None, None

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
        self._overlap, self._cleanup = Overlap(self._exchange), contextlib.ExitStack()
        self._cleanup.callback(self._exchange.close)
        return self

    @property
    def stats(self) -> Stats:
        """This rank's steps, traffic and time since the exchange was made."""
        return self._exchange.counters.stats()

    def close(self) -> None:
        """Brings the dense all-reduce back, and frees the residuals. Every rank must call it."""
        self._cleanup.close()
        self._states = {}
        self._forget_plans()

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
        self._states, self._loss_scales = states, {}
        self._forget_plans()
        self._exchange.compare_again()

    def _forget_plans(self) -> None:
        """They hold the residuals."""
        self._table, self._planned = None, (None, None)
        self._overlap.forget_plans()

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        return self._states.get(id(param), {})

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        placement = self._exchange.placement(param)
        shapes = {name: placement.shape_of(name) for name in placement.residuals()}
        residuals = {name: paddle.zeros(shape, "float32") for name, shape in shapes.items()}
        return {"step": paddle.zeros([1], "int64"), **residuals}

    def _expect(self, params: Sequence[Tensor], sketch: bool, loss_scale: float) -> None:
        """Collective, before a backward pass at whose end these will be averaged."""

        def prepare(early: TensorList) -> None:
            self._rows(early)
            self._follow(early, loss_scale)

        trainable = {id(param): param for param in params if not param.stop_gradient}
        with _interrupts.held(), self._exchange.counters.timing("exchange"), paddle.no_grad():
            self._overlap.begin(list(trainable.values()), sketch, prepare)

    @paddle.no_grad()
    def _average(
        self,
        params: Sequence[Tensor],
        *,
        limit: float,
        sketch: bool = False,
        vocabularies: Collection[int] = (),
        loss_scale: float = 1.0,
        found_inf: Any = None,
        rates: Sequence[float] = (),
    ) -> Average:
        """Collective. Replaces the parameters' gradients by the decoded mean, unless it skips.

        `vocabularies` has the ids of those that need `row_rhos`.
        """
        params, own = gradients.present({id(param): param for param in params}.values())
        with (
            _interrupts.held(),
            self._exchange.counters.timing("exchange"),
            modes.without_autocast(),
        ):
            grads = gradients.plain(params, own)
            remarks = self._overlap.remarks()
            likely = None
            if self._planned[0] == (params.words, sketch) and not self._overlap.has_sent:
                likely = self._planned[1]
                self._follow(params, loss_scale)
            step = self._exchange.agree(params, grads, found_inf, limit, rates, remarks, likely)
            stale, irregular = step.remarks
            usable = set() if step.skipped else set(map(id, step.params)) - stale
            by_rows, row_rhos = _gradients_of(vocabularies, step), {}
            with self._exchange.together():
                shares = RowShares([*by_rows.values()], self._exchange.route) if by_rows else None
                arrived = self._overlap.conclude(usable, irregular)
                norms = self._decode(step, arrived, sketch, loss_scale)
                if shares:
                    rhos = shares.rhos([norms[key][0] for key in by_rows], self._exchange.counters)
                    row_rhos = dict(zip(by_rows, rhos, strict=True))
            if step.grads.words != own.words:
                held = set(map(id, own))
                for param, grad in zip(step.params, step.grads, strict=True):
                    if id(grad) not in held:
                        gradients.put(param, grad)
        return Average(step.params, step.skipped, norms, row_rhos)

    def _decode(
        self, step: Step, arrived: Iterable[Arrived], sketch: bool, loss_scale: float
    ) -> dict[int, tuple[float, float]]:
        """Ends the buckets that have travelled during the backward pass, and sends the rest."""
        counters = self._exchange.counters
        is_left = np.ones(len(step.params), bool)
        parts: list[tuple[TensorList, Any, list[Any]]] = []
        for bucket in arrived:
            index = step.params.find(bucket.params)
            assert index is not None
            is_left[index], grads = False, step.grads.take(index)
            bucket.feedback.apply(grads)
            pairs = zip(bucket.plan.transfers, bucket.packets, strict=True)
            decoded = [one.decode(packets, bucket.side, None, grads) for one, packets in pairs]
            counters.add(Traffic(dense=bucket.plan.traffic.dense))
            parts.append((bucket.params, bucket.side.true_norm, decoded))
        if len(left := is_left.nonzero()[0]) and not step.skipped:
            params = step.params.take(left)
            parts.append(
                (
                    params,
                    *self._send(params, step.grads.take(left), sketch, loss_scale, step.measured),
                )
            )
        if not (sketch and parts):
            return {}
        lists, true, by_plan = zip(*parts, strict=True)
        counters.true_norms = paddle.concat(true)
        # Each transfer has filled its own places in its plan's table.
        norms = zip(
            counters.true_norms.tolist(),
            paddle.concat(list(map(paddle.add_n, by_plan))).tolist(),
            strict=True,
        )
        return dict(zip(map(id, itertools.chain(*lists)), norms, strict=True))

    def _send(
        self,
        params: TensorList,
        grads: TensorList,
        sketch: bool,
        loss_scale: float,
        measured: Measured | None,
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the true norms, and each transfer's decoded ones."""
        if self._planned[0] != (params.words, sketch):
            self._planned = (params.words, sketch), self._exchange.plan(*self._rows(params), sketch)
        plan = self._planned[1]
        self._follow(params, loss_scale)
        side, decoded_norms = plan.measure(grads, None, measured), []

        def stages(transfer: Transfer) -> Stages:
            packets = yield from transfer.travel(grads, side, None)
            decoded_norms.append(transfer.decode(packets, side, None, grads))

        plan.send(map(stages, plan.transfers))
        return side.true_norm, decoded_norms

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


def _gradients_of(keys: Collection[int], step: Step) -> dict[int, Tensor]:
    if step.skipped or not keys:
        return {}
    pairs = zip(map(id, step.params), step.grads, strict=True)
    return {key: grad for key, grad in pairs if key in keys}


def _load(state_dict: Mapping[str, Any], key: str, tensor: Tensor) -> None:
    if key not in state_dict:
        raise ValueError(f"The checkpoint lacks the key {key!r}.")
    value, dtype = np.asarray(state_dict[key]), storage.dtype_of(tensor)
    if (value.shape, str(value.dtype)) != (tuple(tensor.shape), dtype):
        raise ValueError(
            f"The checkpoint's {key!r} is {value.dtype}{list(value.shape)}, but this exchange "
            f"needs {dtype}{list(tensor.shape)}."
        )
    storage.write(tensor, value)
