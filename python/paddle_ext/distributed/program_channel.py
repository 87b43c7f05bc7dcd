"""A channel's collectives as ops of a PIR program."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import _C_ops

from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed.channel import Channel, GlooChannel, Pending

_GLOO_OP = "paddle_ext_gloo"


class ProgramChannel:
    def __init__(self, channel: Channel) -> None:
        self._on_gloo = isinstance(channel, GlooChannel)
        self._id, self.size, self.rank = channel.group.id, channel.size, channel.rank

    def all_gather(self, tensor: Tensor) -> Pending:
        if self._on_gloo:
            shape = [self.size * tensor.shape[0], *tensor.shape[1:]]
            out = self._gloo("all_gather", tensor, paddle.zeros(shape, tensor.dtype))
        else:
            out = _C_ops.all_gather(tensor, self._id, self.size)
        return Pending(lambda: out)

    def all_to_all(self, tensor: Tensor) -> Pending:
        if self._on_gloo:
            out = self._gloo("all_to_all", tensor, paddle.zeros(tensor.shape, tensor.dtype))
        else:
            out = _C_ops.all_to_all(tensor, self._id)
        return Pending(lambda: out)

    def broadcast_at_startup(self, params: Sequence[Tensor]) -> None:
        """Makes the startup program end with the first rank's values in `params`."""
        startup = paddle.static.default_startup_program()
        names = {param.name for param in params if 0 not in param.shape}
        values = [
            op.operand_source(0)
            for op in startup.global_block().ops
            if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] in names
        ]
        with paddle.static.program_guard(startup):
            if not self._on_gloo:
                for value in values:
                    _C_ops.broadcast_(value, self._id, 0)
            elif values:
                self._gloo("broadcast", *values)

    def _gloo(self, kind: str, *tensors: Tensor) -> Tensor:
        *results, _ = _C_ops._run_custom_op(
            _GLOO_OP, list(tensors), modes.turn(_GLOO_OP), kind, self._id, self.size
        )
        return results[-1]


def in_this_mode(channel: Channel) -> Channel | ProgramChannel:
    return channel if modes.is_dynamic() else ProgramChannel(channel)
