"""The stand-in has NCCL's calls, and finds the faults that it is there for."""

import contextlib
import inspect
import re
from unittest import mock

import nccl_stand_in
import paddle
import paddle.distributed as dist
import pytest
from nccl_stand_in import ProcessGroupNCCL

from paddle_ext._paddle import all_reduce
from paddle_ext._paddle.streams import SideStream
from paddle_ext.distributed._comm import groups
from paddle_ext.distributed._comm.groups import open_channel

pytestmark = pytest.mark.gloo_only


@pytest.mark.parametrize(
    "name", ["all_gather_into_tensor", "all_to_all_single", "broadcast", "all_reduce"]
)
def test_its_calls_have_paddles_signatures(name):
    first = re.search(r"\((self.*)\) ->", getattr(paddle.base.core.ProcessGroup, name).__doc__)[1]
    ours = inspect.signature(getattr(ProcessGroupNCCL, name)).parameters
    assert [one.rstrip("_") for one in ours] == re.findall(r"(\w+): ", first)


def misuse(fault):
    with nccl_stand_in.in_use():
        (channel := open_channel(dist.get_group(0))).connect()
        group = channel.group.process_group
        x, out = paddle.ones([2]), paddle.zeros([4])
        if fault == "order" and dist.get_rank():
            task = group.all_reduce(x, paddle.base.core.ReduceOp.SUM, False)
        else:
            task = group.all_gather_into_tensor(out, x, False)
            assert out.isnan().all()
        if fault == "changed":
            x.scale_(2)
        if fault == "freed":
            del x
        with pytest.raises(nccl_stand_in.Fault) as caught:
            task.wait()
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "said"),
    [("changed", "changed in flight"), ("freed", "freed in flight"), ("order", "different orders")],
)
def test_it_finds_a_misuse(ranks, fault, said):
    assert all(said in message for message in ranks(2).run(misuse, fault))


def misuse_a_stream(fault):
    with nccl_stand_in.in_use(), contextlib.suppress(nccl_stand_in.Fault):
        world, x = open_channel(dist.get_group(0)), paddle.ones([2])
        own, side = groups.join(world, [0, 1], shared=False), SideStream(world.device)
        own.connect()
        lazy = (
            groups._new_group("nccl", 2**25, [0, 1], world.gather_json)
            if fault == "connect"
            else None
        )
        in_backward = {
            "wait": lambda: own.all_gather(x)(),
            "join": side.join,
            "connect": lambda: open_channel(lazy).all_gather(x),
        }
        if fault == "unordered":
            paddle.device.set_stream(side._stream)
            own.all_gather(x)
        elif fault == "Paddle's":
            dist.all_reduce(x) if dist.get_rank() else world.all_gather(x)()
        else:
            with (
                mock.patch.object(all_reduce._Backward, "depth", 1),
                pytest.raises(nccl_stand_in.Fault),
            ):
                in_backward[fault]()
            groups.close(own)
    return nccl_stand_in.faults


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wait", "waited for all_gather in a backward pass"),
        ("join", "waited for a side stream in a backward pass"),
        ("connect", "connected its ring in a backward pass"),
        ("unordered", "did not wait for the one that computes"),
        ("Paddle's", "different orders"),
    ],
)
def test_it_finds_a_misused_stream(ranks, fault, said):
    assert all(said in faults[0] for faults in ranks(2).run(misuse_a_stream, fault))


def cross_two_collectives():
    """Each rank's side stream waits for a collective that the other starts only later."""
    with nccl_stand_in.in_use():
        world, x = open_channel(dist.get_group(0)), paddle.full([1], dist.get_rank())
        own, side = groups.join(world, [0, 1], shared=False), SideStream(world.device)
        own.connect()
        if dist.get_rank():
            dist.all_reduce(paddle.ones([1]))
        with side.following():
            gathered = own.all_gather(x)()
        if not dist.get_rank():
            dist.all_reduce(paddle.ones([1]))
        side.join()
        return gathered.tolist(), list(nccl_stand_in.faults)


def test_a_side_stream_blocks_without_blocking_the_host(ranks):
    assert ranks(2).run(cross_two_collectives) == [([0, 1], [])] * 2


def drop_a_collective():
    with nccl_stand_in.in_use():
        channel = open_channel(dist.get_group(0))
        channel.all_to_all(paddle.ones([2]))
        return channel.gather_json(dist.get_rank()), list(nccl_stand_in.faults)


def test_a_channel_keeps_the_tensors_of_a_collective_that_nothing_waits_for(ranks):
    assert ranks(2).run(drop_a_collective) == [([0, 1], [])] * 2
