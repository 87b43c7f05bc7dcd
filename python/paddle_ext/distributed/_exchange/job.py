"""What an exchange is told about its job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from paddle_ext import _arguments
from paddle_ext._paddle import fleet, sharding
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._ranks import topology
from paddle_ext.distributed._wire.codec import DENSE, Encoding


@dataclass(frozen=True)
class Options:
    group: Any
    ranks_per_node: int | None
    bucket_numel: int
    seed: int
    # None leaves it to a trial.
    overlap: bool | None
    # Whether the sharding group's traffic is compressed too.
    is_sharded: bool = False

    @property
    def overlaps(self) -> bool:
        return self.overlap is not False

    @classmethod
    def checked(cls, group: Any, ranks_per_node: Any, bucket_numel: Any, seed: Any) -> Options:
        topology.check_group(group)
        if ranks_per_node is not None:
            ranks_per_node = _arguments.integer("ranks_per_node", ranks_per_node, 1, 2**31)
        bucket_numel = _arguments.integer("bucket_numel", bucket_numel, 1, 2**62)
        seed = _arguments.integer("seed", seed, 0, 2**63 - 1)
        return cls(group, ranks_per_node, bucket_numel, seed, overlap_setting())

    def for_sharding(self) -> Options:
        """Collective. Raises if the job's sharding can't be compressed."""
        is_sharded = topology.compresses_sharding()
        sharding.check(is_sharded)
        if is_sharded and self.group and list(self.group.ranks) != fleet.data_parallel_ranks():
            raise ValueError(
                f"group has the ranks {self.group.ranks}, but a sharded job averages over Fleet's "
                "own groups: leave it out."
            )
        return replace(self, is_sharded=is_sharded)


def overlap_setting() -> bool | None:
    if (value := os.environ.get("PADDLE_EXT_OVERLAP")) not in ("0", "1", None):
        raise ValueError(f"PADDLE_EXT_OVERLAP must be 0 or 1, but is {value!r}.")
    return None if value is None else value == "1"


class Source:
    """The owner of the gradients."""

    # Whether any element that gets no gradient must stay as it is, or only a pruned weight.
    watches_all_zeros = False

    def params(self) -> Sequence[Tensor]:
        """Each once, in the same order on every replica. The list may grow at its end."""
        raise NotImplementedError

    def encoding(self, param: Tensor) -> Encoding:
        return Encoding(DENSE)

    def sharding_rank(self, param: Tensor) -> int:
        """Of its owner, where the sharding is compressed."""
        return 0

    def optimizers(self) -> Sequence[Any]:
        return ()

    def check_job(self) -> None:
        """Raises if Fleet is set up in a way that this owner can't work with."""

    def is_averaged(self, param: Tensor) -> bool:
        """False for one that is listed, but that each rank has so far kept to itself."""
        return True

    def kept_equal(self, shared: list[Tensor]) -> list[Tensor]:
        """Those whose weights should be the same on all replicas."""
        return shared

    def to_adopt(self, shared: list[Tensor]) -> list[Tensor]:
        """Those that are overwritten with the first replica's, at the start and after a load."""
        return shared

    def adopted(self, params: list[Tensor]) -> None:
        """These have been overwritten with the first replica's."""

    def facts(self) -> Mapping[str, Any]:
        """What must be equal on all replicas, beyond the shapes, types and encodings."""
        return {}
