"""A list of tensors that an op takes, or takes a part of, without a Python loop over them.

The library still checks every tensor in every call, because Paddle may give a tensor other memory
or another type at any time.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_ext import _library

# Places in a list.
Index = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Facts(NamedTuple):
    """An array of each, over a list's tensors. All are 0 unless a tensor is dense and has data."""

    data: Index
    numel: Index
    # Equal for tensors on one device.
    place: Index
    is_contiguous: Mask
    is_float32: Mask
    is_float64: Mask

    @property
    def is_on_cpu(self) -> Mask:
        return self.place == 1


def words_of(objects: Iterable[Any]) -> bytes:
    """Their ids, packed. An array of objects holds just those."""
    return np.fromiter(objects, object).tobytes()


class TensorList(Sequence[Any]):
    """It never changes, and keeps its tensors alive, so their addresses stay valid."""

    _chosen: Index | None = None
    _found: tuple[bytes, Index | None] | None = None

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._all = list(tensors)
        self.words = words_of(self._all)
        self.addresses: Index = np.frombuffer(self.words, np.int64)
        # The library takes the addresses on trust.
        self.others = [k for k in set(map(type, self._all)) if paddle.Tensor not in k.__mro__]

    @classmethod
    def of(cls, tensors: Iterable[Any]) -> TensorList:
        return tensors if type(tensors) is cls else cls(tensors)

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorList:
        return TensorList(copy.deepcopy(list(self), memo))

    def __len__(self) -> int:
        return len(self.addresses)

    def __iter__(self) -> Iterator[Any]:
        if self._chosen is None:
            return iter(self._all)
        return map(self._all.__getitem__, self._chosen.tolist())

    def __getitem__(self, place: Any) -> Any:
        if self._chosen is None:
            return self._all[place]
        return list(self)[place] if isinstance(place, slice) else self._all[self._chosen[place]]

    def take(self, index: Index) -> TensorList:
        part = TensorList.__new__(TensorList)
        part._all, part.others, part.addresses = self._all, self.others, self.addresses[index]
        part.words = part.addresses.tobytes()
        part._chosen = index if self._chosen is None else self._chosen[index]
        return part

    def find(self, tensors: TensorList) -> Index | None:
        """The places of these very objects, or None unless all are here."""
        if self._found is None or self._found[0] != tensors.words:
            order, rising = self._sorted
            index = None
            if len(order) or not len(tensors):
                index = order.take(rising.searchsorted(tensors.addresses), mode="clip")
            is_right = index is not None and self.addresses[index].tobytes() == tensors.words
            self._found = tensors.words, index if is_right else None
        return self._found[1]

    @functools.cached_property
    def _sorted(self) -> tuple[Index, Index]:
        order = self.addresses.argsort()
        return order, self.addresses[order]

    def facts(self) -> Facts:
        """In dynamic mode. Asking each tensor in Python takes longer than updating a small one."""
        addresses = self.addresses
        if self.others:
            addresses = addresses * [isinstance(one, paddle.Tensor) for one in self]
        columns = _library.describe(addresses.tobytes()).T
        return Facts._make([*columns[:3], *columns[3:].astype(bool)])

    def digest(self) -> int | None:
        """Of the names and types, in dynamic mode. Reading each in Python is slow."""
        return None if self.others else _library.digest(self.words)
