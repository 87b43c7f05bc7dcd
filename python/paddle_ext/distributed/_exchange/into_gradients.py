"""The sink that writes the mean where an all-reduce would."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import paddle

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange.norms import Norms, ratios
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.precision import Precision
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
    # As the ranks have voted: their gradients' norm, and the loss scale that it lacks.
    norm: float = 0.0
    loss_scale: float = 1.0


class Voter(Protocol):
    """One of the optimizers whose gradients travel together."""

    precision: Precision

    def fill_in(self, ballot: Ballot) -> None:
        """Is called once the device has been read."""

    def follow_vote(self, step: Step) -> str | None:
        """Returns why the exchange must be careful, if it must."""


class IntoGradients(Sink):
    def __init__(
        self,
        limit: float,
        recipe: Recipe,
        voters: Sequence[Voter] = (),
        passes_unfit: bool = False,
        is_provisional: bool = False,
    ) -> None:
        """With `passes_unfit`, unfit gradients travel as they are, for a script to repair. A
        provisional exchange changes no residual until it is committed."""
        super().__init__(limit, recipe)
        self._voters, self.needs_prints = voters, bool(voters)
        self._passes_unfit, self._is_provisional = passes_unfit, is_provisional
        self._sizes: dict[Flight, dict[Transfer, Sizes]] = {}
        self._put_off: list[tuple[Feedback, TensorList]] = []
        self._own: dict[int, Tensor] = {}
        self._own_prints: dict[int, Array] = {}
        # Some tensors' ids, and how much of their decoded norms is left now that they have zeros.
        self._left: tuple[list[int], Tensor] | None = None

    def fill_in(self, ballot: Ballot, params: TensorList, prints: Array) -> None:
        for voter in self._voters:
            voter.fill_in(ballot)
        norms = fingerprints.norms(prints)
        self._own_prints = dict(zip(map(id, params), prints, strict=True))
        is_fit = norms <= self.limit
        if ballot.unfit and self._passes_unfit:
            # The estimate of a norm may be a little under a tensor's largest element.
            unfit = params.addresses[~(2 * norms <= self.limit)].tolist()
            ballot.remarks.unfit.update(unfit)
            ballot.unfit = not unfit
        ballot.norm = float(np.linalg.norm(norms[is_fit])) / ballot.loss_scale

    def prepare(self, step: Step, measure: Callable[[Step], Flight]) -> Step:
        """Turns the ranks' vote into the bits of each tensor."""
        reasons = [voter.follow_vote(step) for voter in self._voters]
        care = next(filter(None, reasons), None)
        four_bit = frozenset().union(*(voter.precision.four_bit for voter in self._voters))
        unfit = frozenset(step.remarks.unfit)
        self.recipe = replace(self.recipe, care=bool(care), four_bit=four_bit, unfit=unfit)
        return replace(step, care=care)

    def clip(self, step: Step, flights: Iterable[Flight]) -> Iterator[Flight]:
        for flight in flights:
            if self._is_provisional:
                own = TensorList(map(paddle.assign, flight.grads))
                self._own.update(zip(map(id, flight.params), own, strict=True))
            if self._is_provisional and not step.care:
                flight.feedback = Feedback()
                self._put_off.append((flight.feedback, own))
            yield flight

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
        return Average(
            step.params,
            step.skipped,
            step.care,
            norms,
            roots,
            *own,
            None,
            step.norm,
            step.loss_scale,
        )

    def _commit(self) -> None:
        for feedback, own in self._put_off:
            feedback.apply(own)
