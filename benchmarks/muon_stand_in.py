"""Stands in for Paddle's `Muon` and `MuonShardingOptimizer`, which no release has yet.

Both have the attributes and the order of calls that the development branch has, and no more.
"""

import contextlib
import math
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import hybrid_parallel_optimizer
from paddle.distributed.fleet.utils.tensor_fusion_helper import HOOK_ACTION, FusedCommBuffer

from paddle_ext._paddle import gradients, wrapped

_SPLIT = hybrid_parallel_optimizer.DygraphShardingOptimizerV2


def orthogonalised(matrix: Any) -> Any:
    """Newton and Schulz's iteration, with the coefficients of Jordan et al. (2024)."""
    is_wide = matrix.shape[-2] <= matrix.shape[-1]
    swap = [*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2]
    x = matrix if is_wide else matrix.transpose(swap)
    x = x / (x.square().sum(axis=[-2, -1], keepdim=True).sqrt() + 1e-7)
    for _ in range(5):
        gram = paddle.matmul(x, x, transpose_y=True)
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x if is_wide else x.transpose(swap)


class Muon(paddle.optimizer.Optimizer):
    """It gives AdamW the vectors, and the matrices that have an axis of 2,048 words."""

    def __init__(
        self, learning_rate: Any, parameters: list[Any], grad_clip: Any = None, decay: float = 0.0
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip=grad_clip)
        self._decay = decay
        self._state: dict[str, Any] = {}
        self._muon_param_info_map = {
            p.name: types.SimpleNamespace(use_muon=p.ndim > 1 and 2048 not in p.shape)
            for p in parameters
        }

    @paddle.no_grad()
    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, **_: Any) -> None:
        rate = self.get_lr()
        for param, grad in self._grad_clip(params_grads) if self._grad_clip else params_grads:
            m, v, step = self._state.get(param.name, (0.0, 0.0, 0))
            if self._muon_param_info_map[param.name].use_muon:
                m = 0.95 * m + grad
                move = 0.2 * max(param.shape[-2:]) ** 0.5 * orthogonalised(grad + 0.95 * m)
            else:
                m, v = 0.9 * m + 0.1 * grad, 0.95 * v + 0.05 * grad.square()
                root = (v / (1 - 0.95 ** (step + 1))).sqrt()
                move = m / (1 - 0.9 ** (step + 1)) / (root + 1e-9)
            self._state[param.name] = m, v, step + 1
            paddle.assign(param * (1 - rate * self._decay) - rate * move, param.detach())


class MuonShardingOptimizer:
    """A matrix goes whole to one owner, and all else is split. As in Paddle, a group's matrices
    fill only as many of its ranks as they fill buffers."""

    _create_slice_param = _SPLIT._create_slice_param
    _set_inner_opt_attr = _SPLIT._set_inner_opt_attr

    def __init__(self, optimizer: Any, hcg: Any = None) -> None:
        self._inner_opt, self._parameter_list = optimizer, list(optimizer._parameter_list)
        configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
        self._hcg, self.use_group_call_opt = hcg, False
        self._is_fused = configs.comm_buffer_size_MB > 0
        self._slice_params: dict[str, Any] = {}
        self.param2bucket: dict[str, list[Any]] = {}
        self._params_2d_by_color: dict[Any, list[Any]] = {}
        self._param2rank_2d_by_color: dict[Any, dict[str, int]] = {}
        self._color_to_group_info: dict[Any, dict[str, Any]] = {}
        self._color_to_comm_buffer_list: dict[Any, list[Any]] = {}
        self._local_2d: list[Any] = []
        self.comm_buffer_2d: list[Any] = []
        self._comm_buffer_list: list[Any] = []
        others: dict[Any, list[Any]] = {}
        for param in self._parameter_list:
            color = getattr(param, "color", {"group": hcg.get_sharding_parallel_group()})
            self._color_to_group_info[color.get("color")] = {"group": color["group"]}
            is_matrix = optimizer._muon_param_info_map[param.name].use_muon
            by_color = self._params_2d_by_color if is_matrix else others
            by_color.setdefault(color.get("color"), []).append(param)
        for color, params in self._params_2d_by_color.items():
            self._deal(color, params, max(configs.comm_buffer_size_MB, 0) or 256)
        for color, params in others.items():
            self._split(color, params)
        for name in ("_parameter_list", "_param_groups"):
            self._set_inner_opt_attr(name, [*self._local_2d, *self._slice_params.values()])

    def _group(self, color: Any) -> Any:
        return self._color_to_group_info[color]["group"]

    def _deal(self, color: Any, params: list[Any], buffer_mb: int) -> None:
        group, size = self._group(color), sum(4 * math.prod(param.shape) for param in params)
        active = min(group.nranks, size // (buffer_mb * 2**20) + 1)
        self._param2rank_2d_by_color[color] = {p.name: i % active for i, p in enumerate(params)}
        self._local_2d += params[group.rank :: active] if group.rank < active else []
        for owner in range(min(active, len(params))) if self._is_fused else ():
            own, act = params[owner::active], HOOK_ACTION.REDUCE
            self.comm_buffer_2d.append(FusedCommBuffer(0, own, group, 1, act, group.ranks[owner]))

    def _split(self, color: Any, params: list[Any]) -> None:
        buffer = FusedCommBuffer(0, params, self._group(color), 1, HOOK_ACTION.REDUCE_SCATTER)
        self._comm_buffer_list.append(buffer)
        self._color_to_comm_buffer_list[color] = [buffer]
        for param in params:
            self._create_slice_param(param)
            self.param2bucket[param.name] = [buffer]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner_opt, name)

    def _reduce_2d_grads(self, params: Any, param2rank: Any, comm_group: Any) -> None:
        for param in params:
            grad = param.main_grad.scale_(1 / comm_group.nranks)
            dist.reduce(grad, comm_group.ranks[param2rank[param.name]], group=comm_group)

    def reduce_gradients(self, parameter_list: Any, hcg: Any) -> None:
        for color, params in () if self._is_fused else self._params_2d_by_color.items():
            self._reduce_2d_grads(params, self._param2rank_2d_by_color[color], self._group(color))
        for buffer in (*self.comm_buffer_2d, *self._comm_buffer_list):
            buffer._comm_grads()
            buffer.scale_grads()

    def filter_parameters(self, parameter_list: Any, hcg: Any) -> list[Any]:
        return self._local_2d + [x for x in self._slice_params.values() if x._is_initialized()]

    def _assign_slice_grad(self) -> None:
        for buffer in self._comm_buffer_list:
            for param in buffer.params:
                buffer.assign_slice_grad(param, self._slice_params[param.name])

    def _broadcast_2d_params(self, rank2params: Any, comm_group: Any) -> list[Any]:
        pairs = [(comm_group.ranks[i], param) for i, own in rank2params.items() for param in own]
        return [dist.broadcast(param, root, comm_group) for root, param in pairs]

    @paddle.no_grad()
    def step(self) -> None:
        self._assign_slice_grad()
        params = self.filter_parameters(self._parameter_list, self._hcg)
        self._apply_optimize(None, None, list(zip(params, gradients.of(params), strict=True)))
        for color, matrices in self._params_2d_by_color.items():
            by_owner: dict[int, list[Any]] = {}
            for param in matrices:
                by_owner.setdefault(self._param2rank_2d_by_color[color][param.name], []).append(
                    param
                )
            self._broadcast_2d_params(by_owner, self._group(color))
        for buffer in self._comm_buffer_list:
            buffer.sync_params()

    def clear_grad(self, set_to_zero: bool = True) -> None:
        for param in self._parameter_list:
            param.main_grad.zero_()

    def clear_param_storage(self, color: Any) -> None:
        for param in self._params_2d_by_color.get(color, ()):
            param._clear_to_zero_allocation()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """With `split_param`, Fleet then picks this sharder."""
    with (
        mock.patch.object(paddle.optimizer, "Muon", Muon, create=True),
        mock.patch.object(hybrid_parallel_optimizer, _SPLIT.__name__, MuonShardingOptimizer),
    ):
        sys.modules[wrapped.MUON_MODULE] = sys.modules[__name__]
        try:
            yield
        finally:
            del sys.modules[wrapped.MUON_MODULE]
