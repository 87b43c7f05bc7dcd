"""Decodes a step's mean to where an all-reduce would write it, and keeps its norms."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import paddle

from paddle_ext._paddle import gradients, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.bucket import Bucket, DecodedNorms, Work
from paddle_ext.distributed._core.entries import Entries
from paddle_ext.distributed._core.masks import GradientMasks
from paddle_ext.distributed._core.vote import Step


class IntoGradients:
    def __init__(self, entries: Entries, step: Step) -> None:
        self._entries, self._step = entries, step
        # It has what each bucket whose codec is noisy has found.
        self._decoded: dict[Work, dict[Bucket, DecodedNorms]] = {}
        # For some entries, only these shares of the decoded norms are left after masking.
        self._masked: tuple[Index, Tensor] | None = None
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
        norms = bucket.decode(packets, work)
        if self._step.precision.has_sketches and bucket.encoding.codec.needs_correction:
            self._decoded.setdefault(work, {})[bucket] = norms

    def apply_masks(self, masks: GradientMasks) -> None:
        step = self._step
        index = masks.masked(step.positions, but=step.flags.non_finite)
        if not len(index):
            return
        positions, grads = step.positions[index], step.grads.take(index)
        if not step.precision.has_sketches:
            masks.apply(positions.tolist(), grads)
            return
        before = sketch.norms_on_device(sketch.table(grads))
        masks.apply(positions.tolist(), grads)
        left = sketch.ratios(sketch.norms_on_device(sketch.table(grads)), before)
        self._masked = positions, left.astype("float32")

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
        positions = np.concatenate([work.positions for work in self._decoded])
        rows = np.full(len(self._entries), len(positions))
        rows[positions] = np.arange(len(positions))
        tables = []
        for work, by_bucket in self._decoded.items():
            # Each bucket's has zeros outside its own places.
            decoded = paddle.add_n([norms.decoded_norm for norms in by_bucket.values()])
            tables.append(paddle.stack([work.true_norm, decoded], axis=1))
        table = paddle.concat([*tables, storage.scratch([1, 2], "float32")])
        if self._masked:
            masked, shares = self._masked
            index = np.full((table.shape[0], 2), len(masked))
            index[rows[masked], 1] = np.arange(len(masked))
            shares = paddle.concat([shares, paddle.ones([1], "float32")])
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
