"""Sends a sharded job's updates from their owners to all ranks.

The parameters are the model, and are the same on all ranks. An owner's optimizer updates a *target*
in their place, which is the parameter plus the *residual* that earlier steps have not yet sent. The
owner then encodes the *delta* from the parameter to the target, and all ranks decode and add it.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange import marks
from paddle_ext.distributed._exchange.moving import Moving
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._ranks.waiting import Call
from paddle_ext.distributed._wire import fingerprints
from paddle_ext.distributed._wire.codec import DENSE, Codec
from paddle_ext.distributed._wire.gather import Gather, add_negating
from paddle_ext.distributed._wire.ownership import Placement
from paddle_ext.distributed._wire.pipeline import Pipeline, Stages

# The names of a part's state in a checkpoint.
RESIDUAL, PRINTS, MARKS = "weight_residual", "weight_prints", "weight_marks"


@dataclass(frozen=True)
class Target:
    """What this rank's optimizer updates in place of a part that the rank owns."""

    param: Tensor
    weights: Tensor
    find_gradient: Callable[[], Tensor]


@dataclass(frozen=True)
class _Left:
    """A part's fingerprint as the last step has left it, which is a row of a table."""

    table: Reading
    row: int

    @property
    def prints(self) -> Array:
        return self.table.array[self.row]


class Weights:
    def __init__(
        self, replicas: Replicas, placement: Callable[[Tensor], Placement], seed: int
    ) -> None:
        self._replicas, self._placement, self._seed = replicas, placement, seed
        self._moving = Moving(replicas)
        # By the id of a part that this rank owns. The residuals are bfloat16, which rounds far less
        # than the codec does.
        self._residuals: dict[int, Tensor] = {}
        self._left: dict[int, _Left] = {}
        # The ids of those that the script had written to when this step began.
        self._written: set[int] = set()

    def written(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Those of these parts that this rank owns, and the script has changed since their step."""
        own = [param for param in params if id(param) in self._left]
        pairs = zip(own, fingerprints.of(own), strict=True)
        return [param for param, prints in pairs if self._is_written(param, prints)]

    def _is_written(self, param: Tensor, prints: Array) -> bool:
        left = self._left.get(id(param))
        return left is not None and prints.tobytes() != left.prints.tobytes()

    def begin(self, params: Sequence[Tensor], targets: Sequence[Target]) -> list[Target]:
        """Collective. Fills the targets, and returns those that the script has written to."""
        prints = self._same_on_all_ranks(params)
        for target in targets:
            if id(target.param) not in self._residuals:
                self._residuals[id(target.param)] = storage.scratch(target.param.shape, "bfloat16")
        written = [one for one in targets if self._is_written(one.param, prints[id(one.param)])]
        self._follow_writes([target.param for target in written], prints)
        if targets:
            own = [target.param for target in targets]
            add_negating(own, self._residuals_of(own), [target.weights for target in targets])
        return written

    def _same_on_all_ranks(self, params: Sequence[Tensor]) -> dict[int, Array]:
        """Collective. Where the ranks have written different values, the owner's win, as in the
        dense job. Returns the fingerprints by the parts' ids."""
        prints = fingerprints.of(params)
        if not self._replicas.agreement.has_same(Call.STEP, zlib.crc32(prints.tobytes())):
            own = np.array([zlib.crc32(row.tobytes()) for row in prints], "<u4")
            by_rank = self._replicas.gather_bytes(own.tobytes())
            is_same = np.all([np.frombuffer(theirs, "<u4") == own for theirs in by_rank], axis=0)
            differing = [params[i] for i in (~is_same).nonzero()[0]]
            self._run(self._gather().from_first_replica(self._owners_of(differing), differing))
            prints = fingerprints.of(params)
        return dict(zip(map(id, params), prints, strict=True))

    def _follow_writes(self, written: list[Tensor], prints: Mapping[int, Array]) -> None:
        """A residual outlasts a small write, such as a clamp in every step. It is dropped after one
        that outweighs it, such as a load, and wherever the script has written a zero."""
        self._written = set(map(id, written))
        residuals = self._residuals_of(written)
        lengths = fingerprints.norms(fingerprints.of(residuals))
        for param, residual, length in zip(written, residuals, lengths, strict=True):
            if np.linalg.norm(prints[id(param)] - self._left[id(param)].prints) < length:
                _ops.keep_marked_(x=[residual], marks=[marks.of_nonzero(param)])
            else:
                self._residuals[id(param)] = paddle.zeros_like(residual)

    def keep(self, targets: Sequence[Target]) -> None:
        """Makes the residuals all that the parameters lack of their targets."""
        if targets:
            own, weights = [one.param for one in targets], [one.weights for one in targets]
            _ops.difference_(x=weights, y=own, gap=self._residuals_of(own))

    def send(
        self,
        params: Sequence[Tensor],
        codecs: Sequence[Codec],
        targets: Sequence[Target],
        step: int,
    ) -> None:
        """Collective, after `keep`. The parts that are not dense share one codec."""
        gather = self._gather()
        gather.count_dense(params)
        dense = [p for p, codec in zip(params, codecs, strict=True) if codec == DENSE]
        encoded = [p for p, codec in zip(params, codecs, strict=True) if codec != DENSE]
        own = {id(target.param): target for target in targets}
        for param in dense:
            if id(param) in own:
                paddle.assign(own[id(param)].weights, param)
        self._run(gather.exactly(self._owners_of(dense), dense))
        if encoded:
            sent = [own[id(param)] for param in encoded if id(param) in own]
            deltas, owners = self._residuals_of(one.param for one in sent), self._owners_of(encoded)
            for target, delta in zip(sent, deltas, strict=True):
                self._look_for_still_weights(target, delta)
            self._moving.agree(encoded, owners)
            codec = next(codec for codec in codecs if codec != DENSE)
            masks = list(map(self._moving.marks_of, encoded))
            self._run(gather.encoded(codec, owners, TensorList(encoded), deltas, masks, step))
        self.keep(targets)
        table = fingerprints.reading([target.param for target in targets])
        for row, target in enumerate(targets):
            self._left[id(target.param)] = _Left(table, row)

    def _look_for_still_weights(self, target: Target, delta: Tensor) -> None:
        key = id(target.param)
        is_new = key not in self._left
        if is_new or key in self._written or self._moving.marks_of(target.param) is not None:
            self._moving.look(target.param, target.find_gradient(), delta, is_new)

    def _residuals_of(self, params: Iterable[Tensor]) -> list[Tensor]:
        return [self._residuals[id(param)] for param in params]

    def _owners_of(self, params: Sequence[Tensor]) -> list[int]:
        return [self._placement(param).owner for param in params]

    def _gather(self) -> Gather:
        return Gather(self._replicas.route, self._seed, self._replicas.counters)

    def _run(self, stages: Stages) -> None:
        Pipeline([stages], self._replicas.counters).finish()

    # Checkpoints.

    def state_of(self, param: Tensor) -> dict[str, Tensor]:
        state = {}
        if left := self._left.get(id(param)):
            state[RESIDUAL] = self._residuals[id(param)].astype("float32")
            state[PRINTS] = storage.from_host(left.prints.astype(np.float32))
        if (own := self._moving.marks_of(param)) is not None:
            state[MARKS] = own.clone()
        return state

    def load(self, param: Tensor, state: Mapping[str, Array]) -> None:
        """The part must have been forgotten."""
        if PRINTS in state:
            self._residuals[id(param)] = storage.upload(state[RESIDUAL]).astype("bfloat16")
            self._left[id(param)] = _Left(Reading(storage.upload(state[PRINTS][None])), 0)
        if MARKS in state:
            self._moving.load(param, state[MARKS])

    def forget(self, params: Sequence[Tensor]) -> None:
        for key in map(id, params):
            self._residuals.pop(key, None)
            self._left.pop(key, None)
        self._moving.forget(params)


def saved_state(
    param: Tensor, read: Callable[[str, tuple[int, ...], str], Array], names: Set[str]
) -> dict[str, Array]:
    """Reads a part's state from a checkpoint, which has none if its weights were exact."""
    state = {}
    if PRINTS in names or RESIDUAL in names:
        state[RESIDUAL] = read(RESIDUAL, tuple(param.shape), "float32")
        state[PRINTS] = read(PRINTS, (fingerprints.SUMS,), "float32")
    if MARKS in names:
        state[MARKS] = read(MARKS, (marks.words_of(param),), "int32")
    return state
