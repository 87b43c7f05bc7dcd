"""The private parts of Paddle that we wrap, call or read, as Paddle 3.3 has them."""

from __future__ import annotations

import inspect
import pkgutil
import re
from collections.abc import Iterator

_FLEET = "paddle.distributed.fleet"
_OPTIMIZERS = f"{_FLEET}.meta_optimizers.dygraph_optimizer"
_WHOLE = f"{_OPTIMIZERS}.dygraph_sharding_optimizer:DygraphShardingOptimizer"
_SPLIT, _FUSION = f"{_WHOLE}V2", f"{_FLEET}.utils.tensor_fusion_helper"
_HYBRID, _STAGES = f"{_FLEET}.utils.hybrid_parallel_util", f"{_FLEET}.meta_parallel.sharding"

# Each function's parameters. After "..." it may have any others.
_PARAMETERS = {
    "paddle.distributed.collective:_new_process_group_impl": (
        "backend, store, rank, world_size, group_name, pg_options, group_id, ..."
    ),
    "paddle.distributed.communication.group:Group": "rank_in_group, id, ranks, pg, name, ...",
    "paddle.distributed.communication.stream:all_reduce": "tensor, op, group, ...",
    "paddle.distributed.parallel:_set_default_store": "store",
    "paddle.distributed.parallel:_set_default_backend": "backend",
    "paddle.distributed.spawn:_set_trainer_env": "env_dict, backend",
    f"{_HYBRID}:_apply_collective_grads_eager": "parameters, comm_group, bucket_size, scale",
    f"{_HYBRID}:fused_allreduce_gradients_with_group": "parameter_list, group, ...",
    f"{_HYBRID}:obtain_optimizer_parameters_list": "optimizer",
    f"{_FUSION}:FusedCommBuffer._comm_grads": "self",
    f"{_FUSION}:FusedCommBuffer.scale_grads": "self",
    f"{_FUSION}:FusedCommBuffer.sync_params": "self, ...",
    f"{_WHOLE}": "optimizer, hcg",
    f"{_WHOLE}.reduce_gradients": "self, parameter_list, hcg",
    f"{_WHOLE}._sharding_sync_parameters": "self",
    f"{_SPLIT}": "optimizer, hcg",
    f"{_SPLIT}.reduce_gradients": "self, parameter_list, hcg",
    f"{_SPLIT}._assign_slice_grad": "self",
    f"{_SPLIT}.clear_param_storage": "self, ...",
    f"{_OPTIMIZERS}:HybridParallelOptimizer": "optimizer, ...",
    f"{_STAGES}.group_sharded_optimizer_stage2:GroupShardedOptimizerStage2": "...",
    f"{_STAGES}.group_sharded_stage3:GroupShardedStage3": "...",
    "paddle.distributed.auto_parallel.api:_ShardOptimizer": "...",
    "paddle.amp:AmpScaler.scale": "self, ...",
    "paddle.optimizer:Optimizer.__init__": (
        "self, learning_rate, parameters, weight_decay, grad_clip, name, ..."
    ),
    "paddle.optimizer:Optimizer.apply_gradients": "self, params_grads, ...",
    "paddle.optimizer:Optimizer._apply_optimize": "self, loss, startup_program, params_grads, ...",
    "paddle.optimizer:Optimizer._create_accumulators": "self, block, parameters",
    "paddle.optimizer:Optimizer._create_master_weight": "self, param",
    "paddle.optimizer:Optimizer._create_regularization_of_grad": (
        "self, param, grad, regularization"
    ),
    "paddle.optimizer:Optimizer._get_auxiliary_var": "self, key",
    "paddle.optimizer:Optimizer._set_auxiliary_var": "self, key, val",
}

# The attributes and calls that each one's source must still have.
_WORDS = {
    "paddle:DataParallel": "_layers grad_need_sync group",
    "paddle.amp:AmpScaler": "_scale _enable found_inf",
    "paddle.optimizer:Optimizer": (
        "_accumulators _accumulators_holder _master_weights _param_groups"
    ),
    "paddle.optimizer:Optimizer._apply_optimize": "_grad_clip",
    "paddle.optimizer:Adam": "moment1 moment2 beta1_pow_acc beta2_pow_acc _beta2 _multi_precision",
    "paddle.optimizer:AdamW": "moment1 moment2 beta1_pow_acc beta2_pow_acc _beta2 _multi_precision",
    f"{_HYBRID}:fused_allreduce_gradients_with_group": "_apply_collective_grads_eager",
    f"{_FUSION}:FusedCommBuffer": (
        "_act _comm_group _reset_params_checked_in _sharding_param_grad_view buffer_size "
        "grad_storage sync_param_task"
    ),
    f"{_FUSION}:ShardingGradView": "_index _param _param_begin _param_end",
    f"{_FLEET}.meta_parallel:PipelineLayer": "shared_comm weight_attr layer",
    f"{_WHOLE}": (
        "_broadcast_overlap _inner_opt _param2rank _parameter_list _rank2params _sharding_rank"
    ),
    f"{_SPLIT}": (
        "_comm_buffer_list _inner_opt _parameter_list _sharding_rank _slice_params param2bucket"
    ),
}

# These are compiled, so only their names can be checked.
_NAMES = [
    *(f"paddle:Tensor.{name}" for name in ("_copy_gradient_from", "_getitem_from_offset")),
    *(
        f"paddle:Tensor.{name}"
        for name in ("_grad_ivar", "_register_grad_hook", "_share_buffer_to")
    ),
    *(f"paddle.base.core:{name}" for name in ("TCPStore", "create_or_get_global_tcp_store")),
    *(f"paddle.base.core:{name}" for name in ("eager.get_all_grads", "set_eval_frame", "AmpLevel")),
    *(
        f"paddle.base.core:ProcessGroup.{name}"
        for name in ("all_gather_into_tensor", "scatter_tensor")
    ),
]


def differences() -> list[str]:
    return [
        found for path in {**_PARAMETERS, **_WORDS, **dict.fromkeys(_NAMES)} for found in _of(path)
    ]


def _of(path: str) -> Iterator[str]:
    name = path.partition(":")[2]
    try:
        part = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        yield f"{path.replace(':', '.')} is gone"
        return
    if wanted := _PARAMETERS.get(path):
        own = list(inspect.signature(part).parameters)
        *known, last = wanted.split(", ")
        if own != [*known, last] and (last != "..." or own[: len(known)] != known):
            yield f"{name} takes ({', '.join(own)}), and not ({wanted})"
    if words := _WORDS.get(path):
        for word in sorted(set(words.split()) - set(re.findall(r"\w+", inspect.getsource(part)))):
            yield f"{name} no longer has {word}"
