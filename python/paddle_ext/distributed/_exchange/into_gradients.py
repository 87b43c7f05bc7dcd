"""The sink that writes the mean where an all-reduce would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import paddle

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange import evenness
from paddle_ext.distributed._exchange.norms import Norms, ratios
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
    # None unless some were sketched, and their codec needs a correction.
    norms: Norms | None = None
    # By a vocabulary matrix's id: a table of the roots of rho, and its first token's place there.
    token_roots: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    # By a parameter's id: the fingerprint of this rank's own gradient, if it had one.
    own_prints: dict[int, Array] = field(default_factory=dict)
    # Of a provisional exchange: this rank's own gradients by their parameters' ids, and what makes
    # the exchange count.
    own: dict[int, Tensor] = field(default_factory=dict)
    commit: Callable[[], None] | None = None
    # Where the tensors that have travelled are parts of these: the fingerprints of this rank's.
    part_prints: Reading | None = None


class IntoGradients(Sink):
    def __init__(
        self,
        limit: float,
        recipe: Recipe,
        precision_of: Callable[[int], Precision] | None = None,
        precisions: Sequence[Precision] = (),
        passes_unfit: bool = False,
        is_provisional: bool = False,
        before_vote: Callable[[Ballot], None] = lambda _: None,
    ) -> None:
        """With `passes_unfit`, unfit gradients travel as they are, for a script to repair. A
        provisional exchange changes no residual until it is committed. `before_vote` is called
        once the device has been read."""
        super().__init__(limit, recipe)
        self._precision_of, self._precisions = precision_of, precisions
        self._passes_unfit, self._is_provisional = passes_unfit, is_provisional
        self.needs_prints, self._before_vote = bool(precisions), before_vote
        self._sizes: dict[Flight, dict[Transfer, Sizes]] = {}
        self._put_off: list[tuple[Feedback, TensorList]] = []
        self._own: dict[int, Tensor] = {}
        self._own_prints: dict[int, Array] = {}
        # Some tensors' ids, and how much of their decoded norms is left now that they have zeros.
        self._left: tuple[list[int], Tensor] | None = None

    def fill_in(self, ballot: Ballot, params: TensorList, prints: Array) -> None:
        self._before_vote(ballot)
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
        if not any(evenness.is_due(precision.steps) for precision in self._precisions):
            return
        side_info = None
        for key, codes, columns in evenness.thin_matrices(flight):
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
            before = fingerprints.norms_on_device(fingerprints.table(grads))
            zeros.clear_in(watched, grads)
            left = ratios(fingerprints.norms_on_device(fingerprints.table(grads)), before)
            self._left = list(map(id, watched)), left.astype("float32")

    def results(self, step: Step) -> Sequence[Tensor]:
        return [] if step.remarks.unfit else step.grads

    def average(self, step: Step) -> Average:
        """After the step."""
        tables, roots = [], {}
        for flight, by_transfer in self._sizes.items() if self.recipe.sketch else ():
            noisy = {t: one for t, one in by_transfer.items() if t.encoding.codec.needs_correction}
            if noisy:
                # Each has zeros outside its own places.
                decoded = paddle.add_n([sizes.decoded_norm for sizes in noisy.values()])
                tables.append((flight.params, flight.true_norm, decoded))
            for transfer, sizes in noisy.items():
                for i in transfer.tokens.nonzero()[0]:
                    key = int(flight.params.addresses[transfer.bucket.positions[i]])
                    roots[key] = sizes.token_roots, int(transfer.first_tokens[i])
        norms = Norms.of(tables) if tables else None
        if norms and self._left:
            norms = norms.with_less_decoded(*self._left)
        commit = self._commit if self._put_off else None
        own = self._own_prints, self._own, commit
        return Average(step.params, step.skipped, step.care, norms, roots, *own)

    def _commit(self) -> None:
        for feedback, own in self._put_off:
            feedback.apply(own)
