"""A model's own names for its parameters, and the names that no rank has."""

from __future__ import annotations

import difflib
import itertools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist

from paddle_ext._paddle import fleet, process_groups
from paddle_ext._paddle.modes import Tensor

_census_numbers = itertools.count()


def parameters_of(model: Any) -> dict[str, Tensor]:
    return dict(fleet.unwrapped(fleet.network_of(model)).named_parameters())


class Census:
    """Goes through the job's store and never waits, so a rank with no monitor hangs no other."""

    def __init__(self, wanted: Sequence[str], own: Sequence[str]) -> None:
        self._wanted, self._key = wanted, f"paddle_ext/names/{next(_census_numbers)}"
        self._store = None
        if wanted and dist.get_world_size() > 1 and dist.is_initialized():
            self._store = process_groups.job_store()
            self._store.set(f"{self._key}/{dist.get_rank()}", json.dumps(list(own)))
            self._store.add(self._key, 1)
            self.check()
        else:
            self._report(own)

    def check(self) -> None:
        """Reports once, when every rank has given its names."""
        world = dist.get_world_size()
        if self._store is not None and self._store.add(self._key, 0) >= world:
            lists = [json.loads(self._store.get(f"{self._key}/{rank}")) for rank in range(world)]
            self._store = None
            self._report(sorted(set().union(*lists)))

    def _report(self, known: Sequence[str]) -> None:
        for name in self._wanted:
            if name not in known:
                nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, 3, 0)))
                warnings.warn(
                    f"param_list has {name!r}, which no rank's model has. "
                    f"The nearest names are {nearest}.",
                    stacklevel=2,
                )
