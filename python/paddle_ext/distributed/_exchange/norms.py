"""The true and the decoded norm of each tensor's mean. They stay on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ext._paddle import storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList


@dataclass(frozen=True)
class Norms:
    # By a tensor's id.
    places: dict[int, int]
    # A row of the two norms at each place. The decoded one is 0 where no correction is needed, as
    # it is in one more row at the end, which stands for all other tensors.
    table: Tensor

    @classmethod
    def of(cls, flights: Sequence[tuple[TensorList, Tensor, Tensor]]) -> Norms:
        """From each flight's tensors, and the two tables for the first of them."""
        keys = [key for own, true, _ in flights for key in own.addresses[: true.shape[0]].tolist()]
        rows = [paddle.stack([true, decoded], axis=1) for _, true, decoded in flights]
        table = paddle.concat([*rows, storage.scratch([1, 2], "float32")])
        return cls(dict(zip(keys, range(len(keys)), strict=True)), table)

    def _index(self, keys: Sequence[int]) -> Index:
        other = self.table.shape[0] - 1
        return np.array([self.places.get(key, other) for key in keys], np.int64)

    def ratios(self, params: TensorList) -> Tensor:
        """True over decoded, or 1."""
        own = storage.rows(self.table, self._index(params.addresses.tolist()))
        return ratios(*own.unbind(axis=1))

    def with_less_decoded(self, keys: Sequence[int], shares: Tensor) -> Norms:
        """Only these shares are left of these tensors' decoded norms."""
        index = np.full((self.table.shape[0], 2), len(keys))
        index[self._index(keys), 1] = np.arange(len(keys))
        factors = storage.rows(paddle.concat([shares, paddle.ones([1], "float32")]), index.ravel())
        return Norms(self.places, self.table * factors.reshape([-1, 2]))

    def joined(self, parts: dict[int, list[int]]) -> Norms:
        """Of whole tensors, given by their ids with those of their parts."""
        most = max(map(len, parts.values()), default=0) + 1
        keys = [key for own in (*parts.values(), []) for key in own + [0] * (most - len(own))]
        rows = storage.rows(self.table, self._index(keys)).astype("float64").reshape([-1, most, 2])
        squares = (rows * rows[:, :, 1:].sign()).square().sum(axis=1)
        places = dict(zip(parts, range(len(parts)), strict=True))
        return Norms(places, squares.sqrt().astype("float32"))


def ratios(true: Tensor, decoded: Tensor) -> Tensor:
    return paddle.where(decoded > 0, true / decoded, paddle.ones_like(decoded))
