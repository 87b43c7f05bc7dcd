"""The one table of the functions of Paddle's modules and classes that we wrap.

Paddle has no communication hook. Its parts are named by strings here, so that `signatures.py` can
check a later release before anything imports them.
"""

from __future__ import annotations

import enum
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

FLEET = "paddle.distributed.fleet"
HYBRID, FUSION = f"{FLEET}.utils.hybrid_parallel_util", f"{FLEET}.utils.tensor_fusion_helper"
OPTIMIZERS = f"{FLEET}.meta_optimizers.dygraph_optimizer"
STAGE_1 = f"{OPTIMIZERS}.dygraph_sharding_optimizer:DygraphShardingOptimizer"
STAGE_1_SPLIT = f"{STAGE_1}V2"
MUON_MODULE = f"{FLEET}.meta_optimizers.muon_sharding_optimizer"
STAGE_2 = f"{FLEET}.meta_parallel.sharding.group_sharded_stage2:GroupShardedStage2"
STAGE_3 = f"{FLEET}.meta_parallel.sharding.group_sharded_stage3:GroupShardedStage3"
MUON = f"{MUON_MODULE}:MuonShardingOptimizer"
_AUTO_PARALLEL = "paddle.distributed.auto_parallel.api"
_OURS = "paddle_ext._paddle.optimizer:OptimizerBase"


class When(enum.Enum):
    """A function is wrapped only in a job that meets its condition."""

    # Anything is compressed.
    ALWAYS = enum.auto()
    # Fleet has been set up, or may yet be under `paddle-ext run`.
    FLEET = enum.auto()
    # That holds, and Paddle has Muon's sharder.
    MUON = enum.auto()
    # A compressed optimizer has parameters, which another optimizer may take from it.
    CLAIMED = enum.auto()
    # A DataParallel model has a sparse embedding.
    SPARSE = enum.auto()
    # The ranks talk over NCCL.
    NCCL = enum.auto()


class Row(NamedTuple):
    when: When
    # Names the function of ours that goes around it.
    role: str
    path: str
    # A later release must have these. After "..." it may have any others.
    parameters: str | None = None


ROWS = [
    # These four are where a dense job averages its gradients.
    Row(When.ALWAYS, "forward", "paddle:DataParallel.forward"),
    Row(When.ALWAYS, "backward", "paddle:Tensor.backward"),
    Row(When.ALWAYS, "backward", "paddle.autograd:backward"),
    # Callers bind `fused_allreduce_gradients` at import, but it looks this up at each call.
    Row(
        When.ALWAYS,
        "fused all-reduce",
        f"{HYBRID}:_apply_collective_grads_eager",
        "parameters, comm_group, bucket_size, scale",
    ),
    Row(When.ALWAYS, "loss scale", "paddle.amp:AmpScaler.scale", "self, ..."),
    Row(When.ALWAYS, "read", "paddle.base.framework:EagerParamBase.grad"),
    Row(When.ALWAYS, "read", "paddle.base.framework:EagerParamBase.grad_"),
    Row(When.ALWAYS, "read", "paddle.base.framework:EagerParamBase._grad_ivar"),
    # These two average in ways that we can't replace, and are refused.
    Row(
        When.ALWAYS,
        "all-reduce by hand",
        "paddle.distributed.communication.stream:all_reduce",
        "tensor, op, group, ...",
    ),
    Row(When.ALWAYS, "refused", f"{_AUTO_PARALLEL}:_ShardOptimizer.__init__", "..."),
    Row(When.ALWAYS, "new stage 2 or 3", f"{STAGE_2}.__init__", "self, layer, ..."),
    Row(When.ALWAYS, "new stage 2 or 3", f"{STAGE_3}.__init__", "self, layer, ..."),
    Row(When.FLEET, "gather buffer", f"{FUSION}:FusedCommBuffer.sync_params", "self, ..."),
    Row(When.FLEET, "start buffer", f"{FUSION}:FusedCommBuffer._comm_grads", "self"),
    Row(When.FLEET, "finish buffer", f"{FUSION}:FusedCommBuffer.scale_grads", "self"),
    Row(When.FLEET, "new stage 1", f"{STAGE_1}.__init__", "self, optimizer, hcg"),
    Row(When.FLEET, "new stage 1", f"{STAGE_1_SPLIT}.__init__", "self, optimizer, hcg"),
    Row(When.FLEET, "reduce", f"{STAGE_1}.reduce_gradients", "self, parameter_list, hcg"),
    Row(When.FLEET, "reduce", f"{STAGE_1_SPLIT}.reduce_gradients", "self, parameter_list, hcg"),
    Row(When.MUON, "new stage 1", f"{MUON}.__init__", "self, optimizer, hcg"),
    Row(When.MUON, "reduce", f"{MUON}.reduce_gradients", "self, parameter_list, hcg"),
    Row(
        When.CLAIMED,
        "new optimizer",
        "paddle.optimizer:Optimizer.__init__",
        "self, learning_rate, parameters, weight_decay, grad_clip, name, ...",
    ),
    # Stock's AdamW does not call its base's constructor.
    Row(When.CLAIMED, "new optimizer", "paddle.optimizer.adamw:AdamW.__init__"),
    Row(When.CLAIMED, "step", "paddle.optimizer:Optimizer.step"),
    Row(When.CLAIMED, "step", "paddle.optimizer:Optimizer.minimize"),
    Row(
        When.CLAIMED,
        "step",
        "paddle.optimizer:Optimizer._apply_optimize",
        "self, loss, startup_program, params_grads, ...",
    ),
    Row(When.CLAIMED, "step", "paddle.optimizer.adam:Adam.step"),
    Row(When.CLAIMED, "step", "paddle.optimizer.adamw:AdamW.step"),
    Row(When.CLAIMED, "step", "paddle.optimizer.lbfgs:LBFGS.step"),
    Row(When.CLAIMED, "step", f"{_OURS}.step"),
    Row(When.CLAIMED, "step", f"{_OURS}._apply_optimize"),
    Row(When.SPARSE, "forward", "paddle.nn:Embedding.forward"),
    # `item`, `float`, `bool`, `tolist` and printing all come through these two.
    Row(When.NCCL, "read", "paddle:Tensor.numpy"),
    Row(When.NCCL, "read", "paddle:Tensor._getitem_from_offset"),
]


def has_muon() -> bool:
    """Fleet imports its sharder in the releases that have one."""
    return MUON_MODULE in sys.modules


def functions(when: When) -> Iterator[tuple[Any, str, str]]:
    """Yields the owner, the name and the role of each function that has this condition."""
    for row in ROWS:
        if row.when is when:
            module, _, inside = row.path.partition(":")
            owner, _, name = inside.rpartition(".")
            yield pkgutil.resolve_name(f"{module}:{owner}"), name, row.role
