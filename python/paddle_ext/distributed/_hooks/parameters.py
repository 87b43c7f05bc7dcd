"""Says which of an optimizer's parameters the job averages, and which entries travel for them."""

from __future__ import annotations

import difflib
import fnmatch
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import (
    any_optimizer,
    fleet,
    gradients,
    group_sharded,
    owners,
    sharding,
    sparse_embeddings,
)
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.parts import OwnParts, Part
from paddle_ext._paddle.sharding import Tie
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core.codec import DENSE, Encoding
from paddle_ext.distributed._core.entries import Entries, Entry
from paddle_ext.distributed._hooks.lazy_rows import LazyRows


class Parameters:
    """A script's tensors go by their ids here, and this class leads from those to positions."""

    def __init__(
        self,
        optimizer: Any,
        dense_ids: Set[int] = frozenset(),
        ties: Mapping[int, Tie] | None = None,
        only: Set[int] | None = None,
        is_found: bool = False,
    ) -> None:
        """The dense parameters travel exactly, and another pipeline stage has a copy of the tied
        ones. The job averages `only` some, or all until it says otherwise. An optimizer that
        `paddle-ext run` has found gets nothing that the dense job would not do."""
        self.optimizer, self.is_found = optimizer, is_found
        self.dense_ids, self.ties = dense_ids, ties or {}
        self.only = None if only is None else set(only)
        # In a sharded job it has one of these: stage 1's optimizer, or its shard of stage 2 or 3.
        self.stage_1: Any = None
        self.shard: group_sharded.Shard | None = None
        # Parts may then travel in the parameters' place: this rank's, or all ranks' where the
        # sharding's own traffic is compressed.
        self._slices: OwnParts | owners.AllParts | None = None
        self.all_parts: owners.AllParts | None = None
        # The positions of the whole parameters by their ids, and those of the parts.
        self.wholes: dict[int, int] = {}
        self.parts: dict[Part, int] = {}
        self.lazy_rows = LazyRows() if sparse_embeddings.is_lazy(optimizer) else None

    def let_go(self) -> Callable[[], bool]:
        """Lets the collector have the optimizer. Returns what takes it back, if it is left."""
        optimizer, self.optimizer = weakref.ref(self.optimizer), None

        def take_back() -> bool:
            self.optimizer = optimizer()
            return self.optimizer is not None

        return take_back

    def follow_stage_1(self, stage_1: Any, is_compressed: bool) -> None:
        self.all_parts = owners.AllParts(stage_1, self.dense_ids) if is_compressed else None
        self._slices = self.all_parts or sharding.own_parts(stage_1)
        self.stage_1 = stage_1

    def follow_stage_2_or_3(self, shard: group_sharded.Shard) -> None:
        self.shard = self._slices = shard

    @property
    def is_sharded(self) -> bool:
        """Which gradients are this rank's is then known only at the step."""
        return bool(self.stage_1 or self.shard)

    def include(self, ids: Set[int]) -> bool:
        """The dense job averages these, and so perhaps no others. Returns whether that is news."""
        if self.only is not None and ids <= self.only:
            return False
        self.only = {*(self.only or ()), *ids}
        return True

    # The script's tensors.

    def updated(self) -> list[Tensor]:
        """This rank updates these, apart from what has no replicas. They may be slices."""
        if self.shard:
            return self.shard.updated()
        params = any_optimizer.params(self.optimizer)
        if self.all_parts:
            return list(filter(self.all_parts.has, params))
        return fleet.without_local(params)

    def averaged(self) -> list[Tensor]:
        """The replicas share these among the updated ones."""
        if self.only is None or self.is_sharded:
            return self.updated()
        return [param for param in self.updated() if id(param) in self.only]

    def of_model(self) -> list[Tensor]:
        """Each has an entry. Under sharding, they include those that other ranks update."""
        if self.all_parts:
            return self.all_parts.in_sharding_group()
        if self.stage_1:
            return fleet.without_local(sharding.all_params(self.stage_1))
        if self.shard:
            return self.shard.of_model()
        return self.averaged() if self.is_found else self.updated()

    def lasting_ids(self) -> Iterator[int]:
        """Yields the ids by which Paddle's all-reduces may name its tensors."""
        yield from self.wholes
        if not self.shard:
            yield from map(id, self.averaged())

    def with_mean(self, exchanged: TensorList) -> tuple[TensorList, TensorList]:
        """Returns its tensors whose gradients hold a mean after these were exchanged, and those."""
        if self._slices:
            return gradients.present(self.averaged())
        own = set(map(id, self.averaged()))
        return gradients.present(param for param in exchanged if id(param) in own)

    # The entries.

    @property
    def is_in_parts(self) -> bool:
        return self._slices is not None

    @property
    def positions(self) -> list[int]:
        return [*self.wholes.values(), *self.parts.values()]

    def register(self, entries: Entries, encoding: Encoding, in_model: Set[int] | None) -> None:
        """Brings the table up to date. A parameter outside `in_model` may yet stay on its rank."""

        def entry(param: Tensor, part: Part | None = None) -> Entry:
            own = replace(encoding, by_tokens=False) if part else encoding
            # Each stage cuts its copy of a tied weight in other places, and they must stay equal.
            if id(param) in self.dense_ids or (part and id(param) in self.ties):
                own = Encoding(DENSE)
            is_shared = self.only is None or self.is_sharded or id(param) in self.only
            return Entry(
                param, own, part, is_shared and (in_model is None or id(param) in in_model)
            )

        if not self.is_sharded:
            group_sharded.refuse_slices(self.updated())
        for position in self.positions:
            entries.put(position, entry(entries[position].param, entries[position].part))
        for param in self.of_model():
            if id(param) not in self.wholes:
                self.wholes[id(param)] = len(entries)
                entries.put(len(entries), entry(param))
        for part in self._all_parts():
            if part not in self.parts:
                self.parts[part] = len(entries)
                entries.put(len(entries), entry(part.whole, part))

    def _all_parts(self) -> list[Part]:
        by_name = self._slices.parts() if self._slices else {}
        return [part for parts in by_name.values() for part in parts]

    def are_registered(self, params: Iterable[Tensor]) -> bool:
        if self._slices:
            return len(self.parts) == len(self._all_parts())
        return all(map(self.wholes.__contains__, map(id, params)))

    def positions_of(self, param: Tensor) -> list[int]:
        """These entries travel for one of the optimizer's own tensors."""
        if self._slices:
            return [self.parts[part] for part in self._slices.parts()[param.name]]
        return [self.wholes[id(param)]]

    def positions_of_ids(self, ids: Set[int]) -> set[int]:
        params = [param for param in self.averaged() if id(param) in ids] if ids else []
        return {position for param in params for position in self.positions_of(param)}

    def positions_of_wholes(self, params: Iterable[Tensor]) -> Index:
        return np.fromiter(map(self.wholes.__getitem__, map(id, params)), np.int64)

    def gradients(self, params: list[Tensor]) -> tuple[Index, TensorList]:
        """Returns the entries that have a gradient for these parameters, and those gradients."""
        if self._slices:
            found = self._slices.gradients(params)
            return np.array([self.parts[part] for part in found], np.int64), TensorList(
                found.values()
            )
        params_with, grads = gradients.present({id(param): param for param in params}.values())
        return self.positions_of_wholes(params_with), grads


def checked_patterns(dense: Any) -> list[str]:
    patterns = [dense] if isinstance(dense, str) else dense or []
    if not (isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)):
        raise TypeError(f"dense must be a pattern or a list of them, but is {dense!r}.")
    return list(patterns)


def matching(patterns: Sequence[str], models: Iterable[paddle.nn.Layer]) -> set[int]:
    """Returns the ids of the parameters whose name matches, or that of a layer that they are in."""
    if not patterns:
        return set()
    names: dict[str, set[int]] = {}
    for model in models:
        for prefix, layer in model.named_sublayers(include_self=True):
            for own, param in layer.named_parameters(prefix, include_sublayers=False):
                # As in a state_dict, a wrapper adds nothing to a name.
                words = [word for word in own.split(".") if word != "_layers"]
                for end in range(len(words)):
                    names.setdefault(".".join(words[: end + 1]), set()).add(id(param))
    found: set[int] = set()
    for pattern in patterns:
        if not (chosen := fnmatch.filter(names, pattern)):
            near = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
            raise ValueError(
                f"dense has {pattern!r}, which matches no parameter. The nearest names are {near}."
            )
        found.update(*map(names.__getitem__, chosen))
    return found
