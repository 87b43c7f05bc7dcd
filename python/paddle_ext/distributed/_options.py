"""The options that `compress`, `paddle-ext run` and the compressed optimizers share."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from paddle_ext import _arguments
from paddle_ext._paddle import fleet, group_sharded, sharding
from paddle_ext.distributed._comm import mesh

BUCKET_NUMEL = 2**24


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
    # Whether ranks outside the group hold other shards of the model, and so must skip a step too.
    all_vote: bool = False

    @property
    def may_overlap(self) -> bool:
        return self.overlap is not False

    @classmethod
    def checked(cls, group: Any, ranks_per_node: Any, bucket_numel: Any, seed: Any) -> Options:
        mesh.check_group(group)
        if ranks_per_node is not None:
            ranks_per_node = _arguments.integer("ranks_per_node", ranks_per_node, 1, 2**31)
        bucket_numel = _arguments.integer("bucket_numel", bucket_numel, 1, 2**62)
        seed = _arguments.integer("seed", seed, 0, 2**63 - 1)
        return cls(group, ranks_per_node, bucket_numel, seed, overlap_setting())

    def for_sharding(self) -> Options:
        """All ranks call this. It raises if the job's sharding can't be compressed."""
        is_sharded = mesh.compresses_sharding()
        sharding.check(is_sharded)
        if is_sharded and self.group and list(self.group.ranks) != fleet.data_parallel_ranks():
            raise ValueError(
                f"group has the ranks {self.group.ranks}, but a sharded job averages over Fleet's "
                "own groups: leave it out."
            )
        return replace(self, is_sharded=is_sharded)

    def for_stage_2_or_3(self, wrapper: Any) -> Options:
        """All ranks call this. It raises if the job has nothing that can be compressed."""
        shards, replicas = group_sharded.groups_of(wrapper)
        group_sharded.check(wrapper, mesh.spans_nodes(shards))
        if self.group and self.group.ranks != replicas.ranks:
            raise ValueError(
                f"group has the ranks {self.group.ranks}, but the model's dp_group has "
                f"{replicas.ranks}: leave it out."
            )
        return replace(self, group=replicas, overlap=False, all_vote=True)

    def facts(self) -> dict[str, Any]:
        """The replicas must agree on these."""
        return {
            "seed": self.seed,
            "bucket_numel": self.bucket_numel,
            "ranks_per_node": self.ranks_per_node,
            "PADDLE_EXT_OVERLAP": "no value" if self.overlap is None else int(self.overlap),
        }


def overlap_setting() -> bool | None:
    if (value := os.environ.get("PADDLE_EXT_OVERLAP")) not in ("0", "1", None):
        raise ValueError(f"PADDLE_EXT_OVERLAP must be 0 or 1, but is {value!r}.")
    return None if value is None else value == "1"
