"""The private parts of Paddle that we wrap, call or read, as Paddle 3.3 has them."""

from __future__ import annotations

import inspect
import pkgutil
import re
from collections.abc import Iterator

from paddle_ext._paddle import wrapped
from paddle_ext._paddle.wrapped import (
    FLEET,
    FUSION,
    HYBRID,
    MUON,
    OPTIMIZERS,
    STAGE_1,
    STAGE_1_SPLIT,
    STAGE_2,
    STAGE_3,
)

# Each function's parameters. After "..." it may have any others.
_PARAMETERS = {
    **{row.path: row.parameters for row in wrapped.ROWS if row.parameters},
    "paddle.distributed.collective:_new_process_group_impl": (
        "backend, store, rank, world_size, group_name, pg_options, group_id, ..."
    ),
    "paddle.distributed.communication.group:Group": "rank_in_group, id, ranks, pg, name, ...",
    "paddle.distributed.parallel:_set_default_store": "store",
    "paddle.distributed.parallel:_set_default_backend": "backend",
    "paddle.distributed.spawn:_set_trainer_env": "env_dict, backend",
    f"{HYBRID}:fused_allreduce_gradients_with_group": "parameter_list, group, ...",
    f"{HYBRID}:obtain_optimizer_parameters_list": "optimizer",
    f"{FUSION}:FusedCommBuffer.assign_slice_grad": "self, param, slice_param",
    f"{MUON}._reduce_2d_grads": "self, params, param2rank, comm_group",
    f"{MUON}._broadcast_2d_params": "self, rank2params, comm_group",
    f"{STAGE_1_SPLIT}._collect_comm_buffers": "self",
    f"{STAGE_1}._sharding_sync_parameters": "self",
    f"{STAGE_1_SPLIT}._assign_slice_grad": "self",
    f"{STAGE_1_SPLIT}.clear_param_storage": "self, ...",
    f"{OPTIMIZERS}:HybridParallelOptimizer": "optimizer, ...",
    "paddle.optimizer:Optimizer.apply_gradients": "self, params_grads, ...",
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
    f"{HYBRID}:fused_allreduce_gradients_with_group": "_apply_collective_grads_eager",
    f"{FUSION}:FusedCommBuffer": (
        "_act _comm_group _reset_params_checked_in _sharding_param_grad_view buffer_size "
        "grad_storage sync_param_task"
    ),
    f"{FUSION}:ShardingGradView": "_index _param",
    f"{FLEET}.meta_parallel:PipelineLayer": "shared_comm weight_attr layer group",
    STAGE_1: ("_broadcast_overlap _inner_opt _param2rank _parameter_list _rank2params"),
    STAGE_1_SPLIT: (
        "_color_to_comm_buffer_list _comm_buffer_list _inner_opt _parameter_list _slice_params "
        "param2bucket"
    ),
    MUON: (
        "_assign_slice_grad _color_to_comm_buffer_list _color_to_group_info _comm_buffer_list "
        "_inner_opt _param2rank_2d_by_color _parameter_list _params_2d_by_color _slice_params "
        "clear_param_storage param2bucket"
    ),
    STAGE_2: "__sync_buffers _dp_group _group _offload _rank _sharding_optimizers param2rank",
    STAGE_3: (
        "_dp_group _group _offload _optim _param2buffer _rank _sync_buffers _unslice_params "
        "fw_storage update_scaler"
    ),
}

# Only the names of these are checked.
_NAMES = [
    *(row.path for row in wrapped.ROWS if not row.path.startswith("paddle_ext.")),
    "paddle:Tensor._copy_gradient_from",
    "paddle:Tensor._register_grad_hook",
    "paddle:Tensor._share_buffer_to",
    *(f"paddle.base.core:{name}" for name in ("TCPStore", "create_or_get_global_tcp_store")),
    *(f"paddle.base.core:{name}" for name in ("eager.get_all_grads", "set_eval_frame", "AmpLevel")),
    *(
        f"paddle.base.core:ProcessGroup.{name}"
        for name in ("all_gather_into_tensor", "gather", "scatter_tensor")
    ),
]


def differences() -> list[str]:
    return [
        found for path in {**_PARAMETERS, **_WORDS, **dict.fromkeys(_NAMES)} for found in _of(path)
    ]


def _of(path: str) -> Iterator[str]:
    name = path.partition(":")[2]
    if path.startswith(MUON) and not wrapped.has_muon():
        return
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
