"""A channel's collectives as ops of a PIR program. In every run, they call the channel itself.

Paddle's own static collectives have no all-to-all on Gloo, and on NCCL they look for the
communicator under another key than the one that a process group stores it under.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import paddle

from paddle_ext._paddle import callback, devices, ops
from paddle_ext._paddle.direct import OpSpec, Slot
from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed._comm import groups, watchdog
from paddle_ext.distributed._comm.channel import Channel, Pending

_TURN = Slot("turn", is_list=False, optional=False)
# Its result is no list, since PIR's passes would not see that a list's items are written.
_COLLECTIVE = OpSpec(
    "paddle_ext_collective",
    -1,
    (*(Slot(name, is_list=False, optional=False) for name in ("x", "result")), _TURN),
    ("kind", "group_id", "group_size"),
    (("result_out", 1), ("turn_out", 2)),
)
_BROADCAST = OpSpec(
    "paddle_ext_broadcast",
    -1,
    (Slot("x", is_list=True, optional=False), _TURN),
    ("group_id", "group_size"),
    (("x_out", 0), ("turn_out", 1)),
)


class _Kind(enum.IntEnum):
    """Saved programs hold these values."""

    ALL_TO_ALL = 0
    ALL_GATHER = 1
    VOTE = 2


class ProgramChannel:
    def __init__(self, channel: Channel) -> None:
        self._id, self.size, self.rank = channel.group.id, channel.size, channel.rank

    def all_gather(self, tensor: Tensor) -> Pending:
        shape = [self.size * tensor.shape[0], *tensor.shape[1:]]
        return self._append(_Kind.ALL_GATHER, tensor, shape)

    def all_to_all(self, tensor: Tensor) -> Pending:
        return self._append(_Kind.ALL_TO_ALL, tensor, tensor.shape)

    def vote(self, flag: Tensor) -> Tensor:
        """Returns whether any rank's flag is set. The host waits, so it can name a late rank."""
        return self._append(_Kind.VOTE, flag, [1])()

    def _append(self, kind: _Kind, tensor: Tensor, shape: Sequence[int]) -> Pending:
        inputs = tensor, paddle.zeros(shape, tensor.dtype), ops.turn(_COLLECTIVE.name)
        result, _ = ops.run_op(_COLLECTIVE, inputs, (int(kind), self._id, self.size))
        return Pending(lambda: result)

    def broadcast_at_startup(self, params: Sequence[Tensor]) -> None:
        """Makes the startup program end with the first rank's values in `params`."""
        startup = paddle.static.default_startup_program()
        names = {param.name for param in params if 0 not in param.shape}
        values = [
            op.operand_source(0)
            for op in startup.global_block().ops
            if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] in names
        ]
        if values:
            with paddle.static.program_guard(startup):
                inputs = values, ops.turn(_BROADCAST.name)
                ops.run_op(_BROADCAST, inputs, (self._id, self.size))


def _begin(group_id: int, group_size: int) -> Channel:
    channel = groups.open_channel(groups.by_id(group_id))
    if channel.size != group_size:
        raise ValueError(
            f"This program was built for {group_size} ranks, but there are {channel.size}."
        )
    watchdog.begin(watchdog.Call.PROGRAM, channel.group.ranks)
    return channel


def _run_collective(tensors: callback.Tensors, kind: int, *group: int) -> None:
    channel = _begin(*group)
    with tensors as (x, result), devices.on_device_of(result):
        if kind == _Kind.VOTE:
            flags = channel.begin(watchdog.Call.PROGRAM, False, flags=x.item())["flags"]
            arrived = paddle.to_tensor([bool(flags.any())])
        else:
            arrived = (channel.all_gather if kind == _Kind.ALL_GATHER else channel.all_to_all)(x)()
        devices.overwrite(result, arrived)


def _run_broadcast(tensors: callback.Tensors, *group: int) -> None:
    channel = _begin(*group)
    with tensors as params, devices.on_device_of(*params):
        for param in params:
            devices.overwrite(param, paddle.to_tensor(channel.broadcast(param.numpy())))


callback.register(_COLLECTIVE, _run_collective)
callback.register(_BROADCAST, _run_broadcast)
