"""Stands in for Paddle's NCCL process group and a GPU's streams, over Gloo, and is as strict as a
GPU could be.

A collective's output is poisoned until a stream has waited for it. A side stream's work is put off
until something needs it, and then runs on a thread, so it blocks without blocking the host. The
stream that computes is the host's own thread, since Paddle's CPU kernels run there.

These are faults: a tensor changes or is freed in flight; the ranks issue collectives, Paddle's own
too, in different orders; a side stream does not wait for the work before it; and in a backward
pass, a group connects, or the computing stream waits for one of our own groups.
"""

import collections
import contextlib
import functools
import queue
import threading
import weakref
import zlib
from concurrent.futures import Future
from unittest import mock

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.communication.group import Group, _GroupManager

from paddle_ext import _library
from paddle_ext._paddle import all_reduce, direct, modes, streams
from paddle_ext.distributed._comm import gloo, groups, nccl

faults = []
# What has happened, in order: "connect", "shut down" and "issue", each with its group's id, and the
# last with whether it came from the stream that computes.
events = []
_sides = weakref.WeakSet()


class Fault(AssertionError):
    pass


def _fail(message):
    faults.append(message)
    raise Fault(message)


def _not_in_backward(what):
    if all_reduce._Backward.depth:
        _fail(f"{what} in a backward pass")


class Worker:
    """Runs what it is given in order, on a thread that never keeps the process alive."""

    def __init__(self):
        self._work = queue.SimpleQueue()
        thread = threading.Thread(None, self._serve, None, (self._work,), daemon=True)
        thread.start()
        self.stop = weakref.finalize(self, lambda work=self._work: (work.put(None), thread.join(1)))

    @staticmethod
    def _serve(work):
        # Not `dygraph.guard`, which would swap the whole process's name generator at any moment.
        with modes.eagerly_on_this_thread():
            while item := work.get():
                future, run = item
                try:
                    result = run()
                except Exception as error:
                    result = error
                # It holds tensors.
                del item, run
                (future.set_exception if isinstance(result, Exception) else future.set_result)(
                    result
                )

    def submit(self, run):
        self._work.put((future := Future(), run))
        return future


class Stream:
    """A side stream."""

    def __init__(self, *_):
        self._put_off, self._started, self._worker = [], [], Worker()
        # By the ranks of a group: how many collectives it has issued on such groups.
        self.issued = collections.Counter()
        self.has_followed = False
        _sides.add(self)

    @staticmethod
    def start_all():
        for stream in list(_sides):
            stream._started += map(stream._worker.submit, stream._put_off)
            stream._put_off = []

    def put(self, run):
        if not self.has_followed:
            _fail("a side stream did not wait for the one that computes")
        self._put_off.append(run)

    def wait_stream(self, other):
        self.has_followed |= other is _Streams.computing

    def query(self):
        self.start_all()
        return all(one.done() for one in self._started)

    def synchronize(self):
        self.start_all()
        started, self._started = self._started, []
        for one in started:
            one.result()


class Computing:
    def __init__(self):
        self.issued = collections.Counter()

    def put(self, run):
        run()

    def wait_stream(self, other):
        _not_in_backward("the computing stream waited for a side stream")
        other.synchronize()

    def query(self):
        return True


class _Streams:
    computing = current = Computing()

    @classmethod
    def get(cls, *_):
        return (
            cls.current if threading.current_thread() is threading.main_thread() else cls.computing
        )

    @classmethod
    def set(cls, stream):
        before, cls.current = cls.current, stream
        before.has_followed = False
        return before


def _bytes(tensor):
    return np.array(tensor.get_tensor()).tobytes()


def _store(tensor, raw):
    """Into the tensor's own memory, as a kernel would."""
    like = np.array(tensor.get_tensor())
    value = paddle.to_tensor(np.frombuffer(raw, like.dtype).reshape(like.shape))
    paddle.assign(value, tensor.detach())


class Task:
    def __init__(self, name, out, source, combine, is_ours):
        self._name, self._combine, self._is_ours = name, combine, is_ours
        self._out, self._source = weakref.ref(out), weakref.ref(source)
        self.sent, self.arrived = Future(), None
        self._watches = [
            weakref.finalize(one, faults.append, f"a tensor of {name} was freed in flight")
            for one in (out, source)
        ]
        _Streams.get().put(self._begin)

    def _begin(self):
        self.sent.set_result(_bytes(self._source()))
        _store(self._out(), b"\xff" * len(_bytes(self._out())))
        self._before = _bytes(self._source()), _bytes(self._out())

    def is_completed(self):
        Stream.start_all()
        return self.arrived.done()

    def wait(self):
        if self._watches:
            out, source = self._out(), self._source()
            while self._watches:
                self._watches.pop().detach()
            if out is None or source is None:
                _fail(f"a tensor of {self._name} was freed in flight")
            if _Streams.get() is _Streams.computing:
                if self._is_ours:
                    _not_in_backward(f"the computing stream waited for {self._name}")
                Stream.start_all()
            _Streams.get().put(functools.partial(self._end, out, source))
        return True

    def _end(self, out, source):
        rows = self.arrived.result()
        if (_bytes(source), _bytes(out)) != self._before:
            _fail(f"a tensor of {self._name} changed in flight")
        _store(out, self._combine(rows).tobytes())


def _gathered(over, size, raw):
    own = paddle.to_tensor(np.frombuffer(raw, np.uint8))
    out = paddle.empty([size * len(raw)], "uint8")
    over.all_gather_into_tensor(out, own, True)
    return np.array(out.get_tensor()).reshape(size, -1)


class ProcessGroupNCCL:
    """The arguments are named as in Paddle's bindings, except that `in` is a keyword."""

    def __init__(self, over, rank, size, group_id):
        self._over, self._rank, self._size, self._id = over, rank, size, group_id
        # NCCL gets on with a collective whether or not the host waits for it.
        self.worker, self._connected = Worker(), set()
        self.ranks, self._is_ours = None, False

    @classmethod
    def create(cls, store, rank, world_size, group_id, *_):
        over = core.ProcessGroupGloo.create(store, rank, world_size, group_id)
        made = cls(over, rank, world_size, group_id)
        made._is_ours = True
        _library.set_gloo_timeout(group_id, 30 * 60)
        # The later one runs first.
        weakref.finalize(made, _library.release_group, group_id, True).atexit = False
        weakref.finalize(made, made.worker.stop).atexit = False
        return made

    def shutdown(self):
        self.in_turn("shutdown", lambda: None).result()
        self._connected = None
        events.append(("shut down", self._id))

    def name(self):
        return "NCCL"

    def all_gather_into_tensor(self, out, in_, sync_op):
        assert out.shape == [self._size * in_.shape[0], *in_.shape[1:]]
        return self._issue("all_gather", out, in_, sync_op, lambda rows: rows)

    def all_to_all_single(self, out, in_, out_sizes, in_sizes, sync_op):
        in_sizes = in_sizes or [in_.shape[0] // self._size] * self._size
        out_sizes = out_sizes or [out.shape[0] // self._size] * self._size
        assert out.shape == [sum(out_sizes), *in_.shape[1:]] and in_.shape[0] == sum(in_sizes)
        assert out_sizes == [in_sizes[self._rank]] * self._size and min(in_sizes) > 0
        begin, end = sum(in_sizes[: self._rank]), sum(in_sizes[: self._rank + 1])

        def own_parts(rows):
            return rows.reshape(self._size, sum(in_sizes), -1)[:, begin:end]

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
        self._connect("pairs" if name == "all_to_all" else "ring")
        events.append(("issue", self._id, _Streams.get() is _Streams.computing))
        task, over, size = Task(name, out, source, combine, self._is_ours), self._over, self._size
        label, sent = f"{name} of {source.dtype}{source.shape}", task.sent
        task.arrived = self.in_turn(label, lambda: _gathered(over, size, sent.result()))
        if sync_op:
            task.wait()
        return task

    def _connect(self, kind):
        """The first collective of each kind holds up the host until all ranks have come."""
        if kind not in self._connected:
            _not_in_backward(f"the group {self._id} connected its {kind}")
            Stream.start_all()
            self.in_turn(f"connecting the {kind}", lambda: None).result()
            self._connected.add(kind)
            events.append(("connect", self._id))

    def in_turn(self, name, run):
        """Two groups that share ranks can deadlock too, unless a stream uses them in one order."""
        issued, over, size = _Streams.get().issued, self._over, self._size
        issued[self.ranks] += 1
        before = sorted((sorted(key), n) for key, n in issued.items() if key >= self.ranks)
        label = f"{name} after {before}".encode()

        def checked():
            digests = _gathered(over, size, b"%08x" % zlib.crc32(label))
            if (digests != digests[0]).any():
                _fail(f"the ranks issued collectives in different orders: here {label}")
            return run()

        return self.worker.submit(checked)


def _stop_watching_reads():
    """A test may have left a channel alive."""
    if left := nccl._watched_reads.pop("all", None):
        left._patches.remove()


@contextlib.contextmanager
def in_use():
    """Our channels take every group for NCCL's, but those between hosts. Paddle's own collectives
    stay on Gloo, and take their turn among ours."""
    twins, opened, call = {}, nccl.NcclChannel.__init__, direct.call

    def twin_of(group):
        if group.id not in twins:
            stand_in = ProcessGroupNCCL(group.process_group, group.rank, group.nranks, group.id)
            stand_in.ranks = frozenset(group.ranks)
            twins[group.id] = Group(group.rank, group.id, group.ranks, stand_in, group.name)
            _library.set_gloo_timeout(group.id, 30 * 60)
        return twins[group.id]

    def channel_of(group):
        if group.id >= groups.OF_HOSTS:
            return gloo.GlooChannel(group)
        return nccl.NcclChannel(twin_of(group), groups._hosts_of)

    def note_ranks(self, group, hosts_of):
        opened(self, group, hosts_of)
        group.process_group.ranks = frozenset(group.ranks)

    def in_turn(name, method):
        def collective(over, *args, **kwargs):
            listed = (g for g in _GroupManager.group_map_by_id.values() if g.process_group is over)
            if threading.current_thread() is threading.main_thread() and (
                group := next(listed, None)
            ):
                Stream.start_all()
                twin_of(group).process_group.in_turn(f"Paddle's {name}", lambda: None).result()
            return method(over, *args, **kwargs)

        return collective

    _Streams.computing = _Streams.current = Computing()
    faults.clear(), events.clear()
    replaced = {
        groups: {"GlooChannel": channel_of},
        nccl.NcclChannel: {"__init__": note_ranks},
        streams: {"own_gpu": paddle.CPUPlace},
        direct: {"call": lambda *args: _Streams.get().put(functools.partial(call, *args))},
        core: {"ProcessGroupNCCL": ProcessGroupNCCL},
        paddle.device: {
            "Stream": Stream,
            "current_stream": _Streams.get,
            "set_stream": _Streams.set,
        },
        core.ProcessGroupGloo: {
            name: in_turn(name, getattr(core.ProcessGroup, name))
            for name in (
                "all_reduce",
                "all_gather",
                "all_gather_into_tensor",
                "broadcast",
                "reduce",
            )
        },
    }
    with contextlib.ExitStack() as stack:
        for owner, values in replaced.items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **values))
        stack.callback(_stop_watching_reads)
        yield
    for group_id, twin in twins.items():
        twin.process_group.worker.stop()
        nccl.forget(group_id)


_stack = contextlib.ExitStack()


def start():
    _stack.enter_context(in_use())


def stop():
    """Returns the faults since the start."""
    _stack.close()
    return list(faults)
