"""Stands in for Paddle's NCCL process group, over Gloo, and is as strict as a GPU could be.

A collective's output is poisoned until `wait()`. It is a fault if an input changes in flight, if a
tensor is freed in flight, or if the ranks issue their collectives in different orders.
"""

import collections
import contextlib
import queue
import threading
import weakref
import zlib
from concurrent.futures import Future
from unittest import mock

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.communication.group import Group

from paddle_ext import _library
from paddle_ext._paddle import modes
from paddle_ext.distributed._ranks import channel

faults = []
# By the ranks of a group: how many collectives this rank has issued on such groups.
_issued = collections.Counter()


class Fault(AssertionError):
    pass


def _fail(message):
    faults.append(message)
    raise Fault(message)


def _store(tensor, raw):
    """Into the tensor's own memory, as a kernel would."""
    like = tensor.numpy()
    value = paddle.to_tensor(np.frombuffer(raw, like.dtype).reshape(like.shape))
    paddle.assign(value, tensor.detach())


class Task:
    def __init__(self, name, out, source, future, combine):
        self._name, self._future, self._combine = name, future, combine
        self._out, self._source = weakref.ref(out), weakref.ref(source)
        _store(out, b"\xff" * out.numpy().nbytes)
        self._before = source.numpy().tobytes(), out.numpy().tobytes()
        self._watches = [
            weakref.finalize(one, faults.append, f"a tensor of {name} was freed in flight")
            for one in (out, source)
        ]

    def is_completed(self):
        return self._future.done()

    def wait(self):
        if self._watches:
            out, source = self._out(), self._source()
            while self._watches:
                self._watches.pop().detach()
            if out is None or source is None:
                _fail(f"a tensor of {self._name} was freed in flight")
            if (source.numpy().tobytes(), out.numpy().tobytes()) != self._before:
                _fail(f"a tensor of {self._name} changed in flight")
            _store(out, self._combine(self._future.result()).tobytes())
        return True


def _gathered(gloo, size, raw):
    own = paddle.to_tensor(np.frombuffer(raw, np.uint8))
    out = paddle.empty([size * len(raw)], "uint8")
    gloo.all_gather_into_tensor(out, own, True)
    return out.numpy().reshape(size, -1)


def _serve(work, gloo, size):
    """NCCL gets on with a collective whether or not the host waits for it."""
    # Not `dygraph.guard`, which would swap the whole process's name generator at any moment.
    with modes.eagerly_on_this_thread():
        while item := work.get():
            future, label, raw = item
            try:
                digests = _gathered(gloo, size, b"%08x" % zlib.crc32(label))
                if (digests != digests[0]).any():
                    _fail(f"the ranks issued collectives in different orders: here {label}")
                future.set_result(_gathered(gloo, size, raw))
            except Exception as error:
                future.set_exception(error)


class ProcessGroupNCCL:
    """The arguments are named as in Paddle's bindings, except that `in` is a keyword."""

    def __init__(self, gloo, rank, size):
        self._rank, self._size, self._work = rank, size, queue.SimpleQueue()
        self.ranks = None
        thread = threading.Thread(None, _serve, None, (self._work, gloo, size), daemon=True)
        thread.start()
        self.stop = weakref.finalize(self, lambda work=self._work: (work.put(None), thread.join(1)))

    @classmethod
    def create(cls, store, rank, world_size, group_id, *_):
        gloo = core.ProcessGroupGloo.create(store, rank, world_size, group_id)
        made = cls(gloo, rank, world_size)
        _library.set_gloo_timeout(group_id, channel.TIMEOUT_SECONDS)
        weakref.finalize(made, _library.release_group, group_id, True).atexit = False
        return made

    def name(self):
        return "NCCL"

    def all_gather_into_tensor(self, out, in_, sync_op):
        assert out.shape == [self._size * in_.shape[0], *in_.shape[1:]]
        return self._issue("all_gather", out, in_, sync_op, lambda rows: rows)

    def all_to_all_single(self, out, in_, out_sizes, in_sizes, sync_op):
        assert out.shape == in_.shape and in_.shape[0] % self._size == 0
        assert not out_sizes and not in_sizes

        def own_parts(rows):
            return rows.reshape(self._size, self._size, -1)[:, self._rank]

        return self._issue("all_to_all", out, in_, sync_op, own_parts)

    def broadcast(self, tensor, src, sync_op):
        return self._issue(f"broadcast from {src}", tensor, tensor, sync_op, lambda rows: rows[src])

    def all_reduce(self, tensor, op, sync_op):
        assert op == core.ReduceOp.SUM
        dtype = tensor.numpy().dtype
        return self._issue(
            "all_reduce", tensor, tensor, sync_op, lambda rows: rows.view(dtype).sum(0, dtype)
        )

    def reduce(self, tensor, dst, op, sync_op):
        assert op == core.ReduceOp.SUM
        like = tensor.numpy().dtype

        def total(rows):
            parts = paddle.to_tensor(rows.view(like)).astype("float64")
            # What the other ranks are left with is not defined.
            return (
                (parts.sum(axis=0) * (1 if self._rank == dst else np.nan))
                .astype(tensor.dtype)
                .numpy()
            )

        return self._issue(f"reduce to {dst}", tensor, tensor, sync_op, total)

    def _issue(self, name, out, source, sync_op, combine):
        assert out.dtype == source.dtype and out.dtype != paddle.int16 and 0 not in out.shape
        assert out.is_contiguous() and source.is_contiguous()
        # Two groups that share ranks can deadlock too, unless those ranks use them in one order.
        _issued[self.ranks] += 1
        before = sorted((sorted(key), n) for key, n in _issued.items() if key >= self.ranks)
        label = f"{name} of {source.dtype}{source.shape} after {before}".encode()
        self._work.put((future := Future(), label, source.numpy().tobytes()))
        task = Task(name, out, source, future, combine)
        if sync_op:
            task.wait()
        return task


@contextlib.contextmanager
def in_use():
    """Our channels take every group for NCCL's. Paddle's own collectives stay on Gloo."""
    twins, opened = {}, channel.Channel.__init__

    def twin_of(group):
        if group.id not in twins:
            stand_in = ProcessGroupNCCL(group.process_group, group.rank, group.nranks)
            twins[group.id] = Group(group.rank, group.id, group.ranks, stand_in, group.name)
            _library.set_gloo_timeout(group.id, channel.TIMEOUT_SECONDS)
        return channel.Channel(twins[group.id])

    def open_on_the_cpu(self, group):
        opened(self, group)
        self._device = paddle.CPUPlace()
        # A dense job's reduce-scatter stays on Gloo.
        if isinstance(group.process_group, ProcessGroupNCCL):
            group.process_group.ranks = frozenset(group.ranks)

    _issued.clear()
    faults.clear()
    with (
        mock.patch.object(channel, "GlooChannel", twin_of),
        mock.patch.object(channel.Channel, "__init__", open_on_the_cpu),
        mock.patch.object(core, "ProcessGroupNCCL", ProcessGroupNCCL, create=True),
    ):
        yield
    for twin in twins.values():
        twin.process_group.stop()


_stack = contextlib.ExitStack()


def start():
    _stack.enter_context(in_use())


def stop():
    """Returns the faults since the start."""
    _stack.close()
    return list(faults)
