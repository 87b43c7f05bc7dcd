"""The stand-in has NCCL's calls, and finds the faults that it is there for."""

import inspect
import re

import nccl_stand_in
import paddle
import paddle.distributed as dist
import pytest
from nccl_stand_in import ProcessGroupNCCL

from paddle_ext.distributed._ranks.channel import open_channel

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
        group = open_channel(dist.get_group(0)).group.process_group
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


def drop_a_collective():
    with nccl_stand_in.in_use():
        channel = open_channel(dist.get_group(0))
        channel.all_to_all(paddle.ones([2]))
        return channel.gather_json(dist.get_rank()), list(nccl_stand_in.faults)


def test_a_channel_keeps_the_tensors_of_a_collective_that_nothing_waits_for(ranks):
    assert ranks(2).run(drop_a_collective) == [([0, 1], [])] * 2
