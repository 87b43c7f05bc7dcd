"""The sink that writes the mean where an all-reduce would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import paddle

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange import evenness
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.precision import NOT_FINITE, Precision
from paddle_ext.distributed._exchange.replicas import Ballot, Step
from paddle_ext.distributed._exchange.sinks import Sink
from paddle_ext.distributed._exchange.zeros import Zeros
from paddle_ext.distributed._wire import fingerprints
from paddle_ext.distributed._wire.transfer import Feedback, Flight, Sizes, Transfer


@dataclass(frozen=True)
class Average:
    """What is known of the mean that has been written into the gradients."""

    # Those that any replica had a gradient for.
    params: Sequence[Tensor]
    skipped: bool
    # Why the exchange was careful, if it was.
    care: str | None = None
    # By a parameter's id, where its codec needs a correction: the true norm, and the decoded one.
    norms: dict[int, tuple[float, float]] = field(default_factory=dict)
    # By a vocabulary matrix's id: the root of each token's rho.
    token_roots: dict[int, Array] = field(default_factory=dict)
    # By a parameter's id: the fingerprint of this rank's own gradient, if it had one.
    own_prints: dict[int, Array] = field(default_factory=dict)
    # Of a provisional exchange: this rank's own gradients by their parameters' ids, and what makes
    # the exchange count.
    own: dict[int, Tensor] = field(default_factory=dict)
    commit: Callable[[], None] | None = None
    # Where the tensors that have travelled are parts of these: the pooled sketch of this rank's.
    pooled: Array | None = None


class IntoGradients(Sink):
    def __init__(
        self,
        limit: float,
        recipe: Recipe,
        precision_of: Callable[[int], Precision] | None = None,
        precisions: Sequence[Precision] = (),
        passes_unfit: bool = False,
        is_provisional: bool = False,
    ) -> None:
        """With `passes_unfit`, unfit gradients travel as they are, for a script to repair. A
        provisional exchange changes no residual until it is committed."""
        super().__init__(limit, recipe)
        self._precision_of, self._precisions = precision_of, precisions
        self._passes_unfit, self._is_provisional = passes_unfit, is_provisional
        self.needs_prints = bool(precisions)
        self._sizes: dict[Flight, dict[Transfer, Sizes]] = {}
        self._put_off: list[tuple[Feedback, TensorList]] = []
        self._own: dict[int, Tensor] = {}
        self._own_prints: dict[int, Array] = {}
        # By a tensor's id: how much of its decoded norm is left after its zeros were restored.
        self._left: dict[int, float] = {}

    def fill_in(self, ballot: Ballot, params: TensorList, prints: Array) -> None:
        norms = fingerprints.norms(prints)
        ballot.echoes = any(precision.echo.excess > 1 for precision in self._precisions)
        self._own_prints = dict(zip(map(id, params), prints, strict=True))
        ballot.remarks.edited.update(*(precision.noticed for precision in self._precisions))
        is_fit = norms <= self.limit
        if ballot.unfit and self._passes_unfit:
            # The estimate of a norm may be a little under a tensor's largest element.
            unfit = params.addresses[~(2 * norms <= self.limit)].tolist()
            ballot.remarks.unfit.update(unfit)
            ballot.unfit = not unfit
        ballot.norm = float(np.linalg.norm(norms[is_fit])) / ballot.loss_scale

    def prepare(self, step: Step, measure: Callable[[Step], Flight]) -> Step:
        for key in step.remarks.edited if self._precision_of else ():
            assert self._precision_of
            self._precision_of(key).edited.add(key)
        for key in step.remarks.pruned if self._precision_of else ():
            assert self._precision_of
            self._precision_of(key).evenness.keep_units(key)
        care = None
        for precision in self._precisions:
            precision.noticed -= step.remarks.edited
            reason = NOT_FINITE if step.remarks.unfit else precision.judge(step.norm, step.echoes)
            care = care or reason
        edited = frozenset().union(*(precision.edited for precision in self._precisions))
        unfit = frozenset(step.remarks.unfit)
        even = self.recipe.even - step.remarks.pruned
        self.recipe = replace(self.recipe, care=bool(care), edited=edited, unfit=unfit, even=even)
        return replace(step, care=care)

    def clip(self, step: Step, flights: Iterable[Flight]) -> Iterator[Flight]:
        for flight in flights:
            self._judge_units(flight)
            if self._is_provisional:
                own = TensorList(map(paddle.assign, flight.grads))
                self._own.update(zip(map(id, flight.params), own, strict=True))
            if self._is_provisional and not step.care:
                flight.feedback = Feedback()
                self._put_off.append((flight.feedback, own))
            yield flight

    def _judge_units(self, flight: Flight) -> None:
        side_info = None
        for key, codes, columns in evenness.thin_matrices(flight) if self._precision_of else ():
            assert self._precision_of and flight.side_info is not None
            precision = self._precision_of(key)
            if precision.evenness.wants(key, precision.steps):
                side_info = flight.side_info.numpy() if side_info is None else side_info
                precision.evenness.judge(key, side_info[codes], columns)

    def receive(self, transfer: Transfer, packets: Tensor, flight: Flight) -> None:
        sizes = transfer.decode(packets, flight, into_gradients=True)
        self._sizes.setdefault(flight, {})[transfer] = sizes

    def restore_zeros(self, step: Step, zeros: Zeros) -> None:
        if watched := [p for p in zeros.watched(step.params) if id(p) not in step.remarks.unfit]:
            index = step.params.find(TensorList(watched))
            assert index is not None
            grads = step.grads.take(index)
            if not self.recipe.sketch:
                zeros.clear_in(watched, grads)
                return
            before = fingerprints.norms(fingerprints.of(grads))
            zeros.clear_in(watched, grads)
            left = fingerprints.norms(fingerprints.of(grads)) / np.where(before, before, 1)
            self._left = dict(zip(map(id, watched), left.tolist(), strict=True))

    def results(self, step: Step) -> Sequence[Tensor]:
        return [] if step.remarks.unfit else step.grads

    def average(self, step: Step) -> Average:
        """After the step."""
        norms, roots = {}, {}
        for flight, by_transfer in self._sizes.items() if self.recipe.sketch else ():
            noisy = {t: one for t, one in by_transfer.items() if t.encoding.codec.needs_correction}
            for transfer, (decoded_norm, token_roots) in noisy.items():
                places, keys = transfer.bucket.positions, flight.params.addresses
                assert flight.true_norm is not None
                found = keys[places], flight.true_norm.numpy()[places], decoded_norm.numpy()[places]
                for key, true, decoded in zip(*(one.tolist() for one in found), strict=True):
                    norms[key] = true, decoded * self._left.get(key, 1)
                for i in transfer.tokens.nonzero()[0]:
                    own = token_roots.numpy()[transfer.first_tokens[i] :][: transfer.tokens[i]]
                    roots[int(keys[places[i]])] = own
        commit = self._commit if self._put_off else None
        own = self._own_prints, self._own, commit
        return Average(step.params, step.skipped, step.care, norms, roots, *own)

    def _commit(self) -> None:
        for feedback, own in self._put_off:
            feedback.apply(own)
