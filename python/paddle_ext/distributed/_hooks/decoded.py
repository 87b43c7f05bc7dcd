"""Decodes a step's mean to where an all-reduce would write it, and keeps its norms."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import paddle

from paddle_ext._paddle import gradients, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.bucket import Bucket, DecodedNorms, Work
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.vote import Step


class IntoGradients:
    def __init__(self, exchange: Exchange, step: Step, takes_sketches: bool = False) -> None:
        self._entries, self._masks, self._step = exchange.entries, exchange.masks, step
        # Where these entries stand, the norms are wanted before and after masking. So the masks
        # take passes of their own, where otherwise the decode applies them.
        self._masked_later = step.positions[:0]
        if step.precision.has_sketches:
            self._masked_later = self._masks.masked(step.positions, but=step.flags.non_finite)
        # Only these shares of their decoded norms are left after masking.
        self._shares: Tensor | None = None
        # Each work has a table of its mean's sketches, if the decode takes them.
        self._takes_sketches = takes_sketches and not len(self._masked_later)
        self._sketches: dict[Work, Tensor] = {}
        # It has what each bucket whose codec is noisy has found.
        self._decoded: dict[Work, dict[Bucket, DecodedNorms]] = {}
        # Of a provisional exchange: this rank's own gradients by their parameters' ids, and the
        # works that count only if their step comes.
        self.own: dict[int, Tensor] = {}
        self.deferred: list[tuple[Work, TensorList]] = []

    def make_provisional(self, work: Work) -> None:
        own = TensorList(map(paddle.assign, work.grads))
        self.own.update(zip(map(id, self._entries.params.take(work.positions)), own, strict=True))
        # A step that falls back leaves no residual in any case.
        if not self._step.fallback:
            work.defer()
            self.deferred.append((work, own))

    def consume(self, bucket: Bucket, packets: Tensor, work: Work) -> None:
        marks = None
        if not self._step.precision.has_sketches:
            marks = self._masks.of(work.positions[bucket.index], but=self._step.flags.non_finite)
        norms = bucket.decode(packets, work, marks=marks, sums=self._room_for_sketches(work))
        if self._step.precision.has_sketches and bucket.encoding.codec.needs_correction:
            self._decoded.setdefault(work, {})[bucket] = norms

    def _room_for_sketches(self, work: Work) -> Tensor | None:
        if not self._takes_sketches:
            return None
        if work not in self._sketches:
            self._sketches[work] = storage.scratch([len(work.positions), sketch.SUMS], "float32")
        return self._sketches[work]

    def apply_masks(self) -> None:
        if len(index := self._masked_later):
            grads = self._step.grads.take(index)
            before = sketch.norms_on_device(sketch.table(grads))
            self._masks.apply(self._step.positions[index].tolist(), grads)
            left = sketch.ratios(sketch.norms_on_device(sketch.table(grads)), before)
            self._shares = left.astype("float32")

    def sketches(self, positions: Index, grads: TensorList) -> Tensor:
        """Returns those of these entries' gradients, which hold the mean."""
        if not self._takes_sketches:
            return sketch.table(grads)
        table = paddle.concat(list(self._sketches.values()))
        return storage.rows(table, self._rows(self._sketches)[positions])

    def _rows(self, works: Iterable[Work]) -> Index:
        """Gives each entry's row in these works' joined tables, or else the one after them."""
        positions = np.concatenate([work.positions for work in works])
        rows = np.full(len(self._entries), len(positions))
        rows[positions] = np.arange(len(positions))
        return rows

    def put_missing(self, held: TensorList) -> None:
        """Gives the parameters those of the step's gradients that they did not hold before."""
        if self._step.grads.words != held.words:
            known = set(map(id, held))
            for position, grad in zip(self._step.positions.tolist(), self._step.grads, strict=True):
                if id(grad) not in known and not (entry := self._entries[position]).part:
                    gradients.put(entry.param, grad)

    @property
    def has_norms(self) -> bool:
        return bool(self._decoded)

    def ratios(self, positions: Index) -> Tensor:
        """Returns each entry's true norm over its decoded one, or 1 if it needs no correction."""
        rows, table = self._norms
        return sketch.ratios(*storage.rows(table, rows[positions]).unbind(axis=1))

    def joint_ratios(self, groups: Sequence[Sequence[int]]) -> Tensor:
        """Does the same for tensors that each consist of several entries."""
        (rows, table), most = self._norms, max(map(len, groups)) + 1
        index = np.full((len(groups), most), table.shape[0] - 1)
        for row, positions in zip(index, groups, strict=True):
            row[: len(positions)] = rows[list(positions)]
        norms = storage.rows(table, index.ravel()).astype("float64").reshape([-1, most, 2])
        squares = (norms * norms[:, :, 1:].sign()).square().sum(axis=1)
        return sketch.ratios(*squares.sqrt().astype("float32").unbind(axis=1))

    @functools.cached_property
    def _norms(self) -> tuple[Index, Tensor]:
        """It has each entry's row, and a table on the device of true and decoded norms. The last
        row is zeros, and stands for all entries that have none."""
        tables = []
        for work, by_bucket in self._decoded.items():
            # Each bucket's has zeros outside its own places.
            decoded = paddle.add_n([norms.decoded_norm for norms in by_bucket.values()])
            tables.append(paddle.stack([work.true_norm, decoded], axis=1))
        table = paddle.concat([*tables, storage.scratch([1, 2], "float32")])
        rows = self._rows(self._decoded)
        if self._shares is not None:
            masked = self._step.positions[self._masked_later]
            index = np.full((table.shape[0], 2), len(masked))
            index[rows[masked], 1] = np.arange(len(masked))
            shares = paddle.concat([self._shares, paddle.ones([1], "float32")])
            table = table * storage.rows(shares, index.ravel()).reshape([-1, 2])
        return rows, table

    def token_roots(self) -> dict[int, tuple[Tensor, int]]:
        """Returns by a vocabulary matrix's id a table of roots of rho, and its first place."""
        roots = {}
        for work, by_bucket in self._decoded.items():
            for bucket, norms in by_bucket.items():
                for i in bucket.tokens.nonzero()[0]:
                    param = self._entries[work.positions[bucket.index[i]]].param
                    roots[id(param)] = norms.token_roots, int(bucket.first_tokens[i])
        return roots
