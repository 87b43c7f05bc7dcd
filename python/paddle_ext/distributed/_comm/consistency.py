"""Makes sure that the replicas start alike. Every replica must call these functions."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import direct, modes, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.distributed._comm.program import ProgramChannel
from paddle_ext.distributed._comm.watchdog import Call


def checksum(tensor: Tensor | Array) -> int:
    """It is 0 for zeros, which is what state that has not been made yet stands for."""
    array = np.asarray(tensor)
    return zlib.crc32(array.tobytes()) if array.any() else 0


def compare_facts(
    replicas: Channel | None, find_facts: Callable[[], Mapping[str, Any]]
) -> tuple[str | None, str | None]:
    """Returns the ValueError that `find_facts` has raised here, and the first difference."""
    if replicas is None:
        return None, None
    fault = None
    facts: Mapping[str, Any] = {}
    try:
        facts = find_facts()
    except ValueError as error:
        fault = str(error)
    # Digests go first, so that agreeing costs a few bytes a rank however large the model is.
    if len(set(replicas.gather_json(zlib.crc32(repr(facts).encode())))) == 1:
        return fault, None
    return fault, first_difference(replicas.gather_json(facts), replicas.group.ranks)


def first_difference(facts: list[dict[str, Any]], ranks: list[int]) -> str | None:
    for rank, theirs in zip(ranks, facts, strict=True):
        for name in facts[0] | theirs:
            if facts[0].get(name) != theirs.get(name):
                return (
                    f"The ranks disagree on {name}: rank {ranks[0]} has {facts[0].get(name)}, "
                    f"but rank {rank} has {theirs.get(name)}."
                )
    return None


@paddle.no_grad()
def adopt_first_replica(replicas: Channel | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    """In dynamic mode only the tensors that differ travel, and they are returned."""
    if replicas is None:
        return []
    if not modes.is_dynamic():
        ProgramChannel(replicas).broadcast_at_startup(tensors)
        return []
    tensors = [tensor for tensor in tensors if storage.has_memory(tensor)]
    by_tensor = zip(tensors, *replicas.gather_json(list(map(checksum, tensors))), strict=True)
    differing = [tensor for tensor, *digests in by_tensor if len(set(digests)) > 1]
    for tensor in differing:
        first = paddle.to_tensor(replicas.broadcast(tensor.numpy()))
        with direct.contiguous([tensor], write_back=True) as (target,):
            paddle.assign(first, target.detach())
    return differing


def totals(replicas: Channel | None, call: Call, parts: Mapping[str, Array]) -> dict[str, Array]:
    """Sums each array over the replicas, on the host."""
    if replicas is None:
        return dict(parts)
    with modes.eagerly():
        sizes = replicas.begin(call, value=sum(part.nbytes for part in parts.values()))["value"]
        if len(set(sizes)) > 1:
            raise ValueError(f"The ranks are in {call.describe()} of different optimizers.")
        return {name: replicas.total(part) for name, part in parts.items()}


@contextlib.contextmanager
def loading_together(replicas: Channel | None) -> Iterator[None]:
    """A ValueError inside, on any replica, is raised on all."""
    fault = None
    try:
        yield
    except ValueError as error:
        fault = str(error)
    with modes.eagerly():
        faults = replicas.gather_json(fault, Call.LOAD) if replicas else []
    for found in filter(None, [fault, *faults]):
        raise ValueError(found)
