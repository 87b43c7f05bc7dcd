"""What a step makes a GPU and its host wait for, on the stand-in for NCCL."""

import contextlib
import functools
import io
import os
import signal
import threading
import time
from unittest import mock

import jobs
import nccl_stand_in
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from nccl_stand_in import events
from paddle.amp.auto_cast import amp_global_state
from test_compress import ADAM, SHAPES, references, train
from test_overlap import WIDTH, Network, kept

import reference
from flows import in_mode
from paddle_ext._paddle import devices, process_groups, storage, versions
from paddle_ext._paddle.streams import SideStream
from paddle_ext.distributed import compress
from paddle_ext.distributed._comm import addresses, gloo, groups, nccl, watchdog
from paddle_ext.optimizer import BinaryAdamW

pytestmark = pytest.mark.gloo_only
STEPS = 14


@contextlib.contextmanager
def copies_noted():
    """Between the host and the device, which leaves out the messages between hosts."""
    between_hosts = []

    def noting(kind, function):
        def call(*args, **kwargs):
            is_host = threading.current_thread() is threading.main_thread()
            if is_host and not between_hosts:
                events.append((kind,))
            return function(*args, **kwargs)

        return call

    def unnoted(function):
        def call(*args, **kwargs):
            between_hosts.append(1)
            try:
                return function(*args, **kwargs)
            finally:
                between_hosts.pop()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name, wrap in (
            *((paddle.Tensor, x, functools.partial(noting, "read")) for x in ("numpy", "item")),
            (storage, "upload", functools.partial(noting, "upload")),
            (gloo.GlooChannel, "gather_bytes", unnoted),
        ):
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        yield


def events_of_a_job(name, case):
    """Up to the first step, in each step, and at the close."""
    with (
        nccl_stand_in.in_use(),
        in_mode("dynamic"),
        mock.patch.dict(os.environ, PADDLE_EXT_OVERLAP="1"),
        contextlib.ExitStack() as stack,
    ):
        kept.append(model := paddle.DataParallel(network := Network()))
        params, options = network.parameters(), {"bucket_numel": 700}
        clip = paddle.nn.ClipGradByGlobalNorm(1.0) if case == "clip" else None
        if name == "BinaryAdamW":
            optimizer = BinaryAdamW(1e-3, parameters=params, **options)
        else:
            decay = {"weight_decay": 0.01} if name == "Adam" else {}
            optimizer = getattr(paddle.optimizer, name)(
                1e-3, parameters=params, grad_clip=clip, **decay
            )
            stack.enter_context(compress(model, optimizer, **options))
        params[0].register_hook(lambda _: events.append(("last gradient",)))
        found, scaler = [list(events)], jobs.scaler(case == "loss scale")
        for step in range(STEPS):
            x = paddle.to_tensor(
                reference.randoms((step, dist.get_rank()), [(2, WIDTH)])[0], "float32"
            )
            events.clear()
            with copies_noted():
                scaler.scale(model(x, "plain", step)).backward()
                if case == "looks":
                    paddle.nn.utils.clip_grad_norm_(params, 1.0)
                optimizer.step()
            optimizer.clear_grad()
            found.append(list(events))
        events.clear()
        stack.close()
        assert not nccl_stand_in.faults
        return [*found, list(events)]


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("AdamW", case) for case in ("clip", "looks", "loss scale")),
        *(("Momentum", case) for case in ("plain", "clip")),
        ("Adam", "clip"),
        ("BinaryAdamW", "plain"),
    ],
)
def test_a_step_reads_the_device_once_when_the_backward_pass_is_queued(ranks, name, case):
    for start, *steps, end in ranks(2).run(events_of_a_job, name, case):
        kinds = [kind for kind, *_ in steps[-1]]
        assert (kinds.count("read"), kinds.count("upload")) == (1, 0)
        assert kinds.index("issue") < kinds.index("last gradient") < kinds.index("read")
        before = steps[-1][: kinds.index("read")]
        assert not any(event[2] for event in before if event[0] == "issue")
        # A compressed optimizer learns in its first step that DataParallel has its parameters.
        first = 1 if name == "BinaryAdamW" else 0
        assert not [event for step in steps[first:] for event in step if event[0] == "connect"]
        own = {event[1] for event in start if event[0] == "connect"} - {0}
        assert end == [("shut down", group) for group in own]
        assert len(own) == 1 - first


def stuck(way, ending):
    """Rank 1 comes to a collective only when rank 0 has stopped waiting for it."""
    with (
        nccl_stand_in.in_use(),
        contextlib.redirect_stderr(io.StringIO()) as said,
        mock.patch.multiple(watchdog, _REPORT_SECONDS=0.4, _TICK_SECONDS=0.05, TIMEOUT_SECONDS=2),
    ):
        watchdog.stop_watchdog()
        world = groups.open_channel(dist.get_group(0))
        own, side = groups.join(world, [0, 1], shared=False), SideStream(world.device)
        own.connect()
        x, error, store = paddle.ones([1]), None, paddle.base.core.create_or_get_global_tcp_store()
        key = f"stuck {way} {ending}"
        while dist.get_rank() and not store.add(key, 0):
            time.sleep(0.05)
        with side.following():
            own.all_gather(x)()
            if not dist.get_rank():
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 1.5 * (ending == "Ctrl-C"))
                try:
                    {"item": x.item, "numpy": x.numpy, "step": nccl.drain}[way]()
                except (RuntimeError, KeyboardInterrupt) as caught:
                    error = repr(caught)
                store.add(key, 1)
        side.join()
        is_out_of_step, watchdog._Process.fault = watchdog.is_out_of_step(), None
        return error, said.getvalue(), is_out_of_step


@pytest.mark.parametrize(
    ("way", "ending"), [("item", "time"), ("step", "time"), ("numpy", "Ctrl-C")]
)
def test_a_rank_whose_gpu_is_stuck_says_so_and_can_end(ranks, way, ending):
    error, said, is_out_of_step = ranks(2).run(stuck, way, ending)[0]
    assert ("gave up after 2 s" if ending == "time" else "KeyboardInterrupt") in error
    assert "rank 0 has waited" in said and "for rank 1" in said
    assert is_out_of_step == (ending == "time")


def with_offloaded_moments():
    """A build without a GPU has no pinned memory, so the moments are only said to lie there."""
    copies = []

    def are_with(tensors, others):
        return np.array(["moment2" not in tensor.name for tensor in tensors])

    def moved(tensor, device):
        if "moment2" in tensor.name:
            copies.append(tensor.name)
        return tensor.clone()

    with mock.patch.multiple(devices, are_with=are_with, moved=moved):
        return train(paddle.optimizer.AdamW, ADAM), len(copies)


def test_moments_in_pinned_memory_are_corrected_too(ranks):
    results, copies = zip(*ranks(2).run(with_offloaded_moments), strict=True)
    expected = references(reference.CompressedAdamW, **ADAM)
    jobs.assert_replicas(results, jobs.follow(expected, range(8), 2, SHAPES))
    assert copies == (3 * len(SHAPES),) * 2


def amp_type_after_a_step():
    with mock.patch.object(amp_global_state(), "amp_dtype", "bfloat16"):
        train(paddle.optimizer.AdamW, ADAM, 3)
        return amp_global_state().amp_dtype


def test_a_step_leaves_the_type_of_mixed_precision_alone(ranks):
    assert ranks(2).run(amp_type_after_a_step) == ["bfloat16"] * 2


def interface_for_hosts():
    with mock.patch.dict(os.environ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        with addresses.gloo_at_own_address():
            chosen = os.environ["GLOO_SOCKET_IFNAME"]
        return chosen, "GLOO_SOCKET_IFNAME" in os.environ


def test_the_hosts_talk_over_the_interface_that_the_launcher_uses(ranks):
    np.testing.assert_equal(ranks(2).run(interface_for_hosts), [("lo", False)] * 2)


def side_stream_collectives(flags, allocates_by_stream):
    before = paddle.get_flags(list(flags))
    with mock.patch.object(versions, "ALLOCATES_BY_STREAM", allocates_by_stream):
        paddle.set_flags(flags)
        try:
            found = events_of_a_job("Momentum", "plain")
        finally:
            paddle.set_flags(before)
    return sum(event[0] == "issue" and not event[2] for step in found for event in step)


@pytest.mark.parametrize(
    ("is_stream_safe", "allocates_by_stream"), [(True, True), (False, True), (True, False)]
)
def test_a_side_stream_is_used_only_with_memory_of_its_own(
    ranks, is_stream_safe, allocates_by_stream
):
    flags = {"FLAGS_use_stream_safe_cuda_allocator": is_stream_safe}
    for count in ranks(2).run(side_stream_collectives, flags, allocates_by_stream):
        assert (count > 0) == (is_stream_safe and allocates_by_stream)


def votes_on_nccl():
    """Returns how NCCL has connected the voters, and the Gloo calls of one vote."""
    with nccl_stand_in.in_use():
        voters = groups.open_channel(dist.get_group(0))
        voters.begin(watchdog.Call.STEP)
        with mock.patch.object(process_groups, "start", wraps=process_groups.start) as start:
            headers = voters.begin(watchdog.Call.STEP, value=dist.get_rank())
        assert headers["value"].tolist() == list(range(dist.get_world_size()))
        return voters.group.process_group._connected, [call.args[1] for call in start.mock_calls]


@pytest.mark.parametrize("size", [3, 4])
def test_a_vote_takes_two_calls_and_no_connection_between_each_pair_of_gpus(ranks, size):
    for connected, calls in ranks(size).run(votes_on_nccl):
        assert "pairs" not in connected
        assert calls == ["gather", "broadcast"]
