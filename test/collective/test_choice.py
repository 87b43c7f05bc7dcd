"""`bits="auto"`, on a clock that the test sets."""

import contextlib
import io
from unittest import mock

import paddle.distributed as dist
import pytest
from jobs import assert_replicas
from test_scripts import train

from benchmarks.scripts.job import COMPRESS, DENSE, RUN, job
from paddle_ext.distributed._api import handle_of
from paddle_ext.distributed._comm.mesh import find_peers
from paddle_ext.distributed._hooks import auto_bits
from paddle_ext.distributed._hooks.auto_bits import LinkModel
from paddle_ext.distributed._hooks.hook import open_hooks

PARAMETERS = 26_122


def chooses(way, name, seconds, dense_on_link):
    """A step takes so many seconds on rank 1, by its bits, and one second on the other."""
    clock, used = [0.0], []
    with (
        job(way, bits="auto") as own,
        mock.patch.object(auto_bits, "time", mock.Mock(perf_counter=lambda: clock[0])),
        mock.patch.object(LinkModel, "measured", lambda _: LinkModel(dense_on_link / PARAMETERS)),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        model, optimizer = own.start(name, 0.02 if name == "Momentum" else 0.002)

        def tick(*_):
            used.append(open_hooks[-1].reducers[0].policy.encoding.codec.bits)
            clock[0] += seconds[used[-1]] if dist.get_rank() else 1

        weights = train(own, model, optimizer, range(40), 1, lambda *_: way == DENSE or tick())
        loss = own.held_out(model)
        if way == COMPRESS:
            state = handle_of(open_hooks[-1]).state_dict()
    if way == COMPRESS:
        with job(way, bits="auto") as own:
            own.start(name)
            handle_of(open_hooks[-1]).set_state_dict(state)
    return weights, loss, used, said.getvalue()


@pytest.mark.parametrize(
    ("way", "name", "seconds", "on_link", "tried", "chosen"),
    [
        (COMPRESS, "AdamW", {1: 2.2, 2: 2.3, 4: 2.0, 32: 2.09}, 0.5, [1, 2, 4, 32], 32),
        (RUN, "Momentum", {1: 2.0, 2: 2.09, 4: 2.2, 32: 3.0}, 1.0, [1, 2, 4, 32], 2),
        (COMPRESS, "AdamW", {1: 2.0, 2: 3.0}, 30.0, [1, 2], 1),
        (RUN, "RMSProp", {4: 2.0}, 9.0, [4], 4),
    ],
)
def test_the_most_exact_fast_setting_is_kept(ranks, way, name, seconds, on_link, tried, chosen):
    (_, wanted, *_), _ = ranks(2).run(chooses, DENSE, name, seconds, on_link)
    (weights, loss, used, said), other = ranks(2).run(chooses, way, name, seconds, on_link)
    assert_replicas([weights, other[0]], weights, 0)
    assert loss == pytest.approx(wanted, rel=0.12)
    assert (sorted(set(used)), set(used[26:])) == (tried, {chosen})
    assert (used, other[3]) == (other[2], "")
    assert f"a step takes {1e3 * seconds[tried[0]]:,.0f} ms at {tried[0]} bit" in said
    assert ("over " in said) == (32 not in tried)
    assert said.endswith(f"which --bits {chosen} repeats.\n")


def measures_the_link():
    return LinkModel.measured(find_peers(None).replicas)


def test_all_ranks_measure_the_same_link(ranks):
    first, *others = ranks(3).run(measures_the_link)
    assert others == [first, first]
    assert first.dense_seconds > 0
