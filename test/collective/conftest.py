import contextlib
import os
import signal

import jobs
import nccl_stand_in
import pytest
import test_sharding

from benchmarks import ranks as rank_pool

APART = {"test_overlap", "test_scripts", "test_sharding", "test_vocabulary"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Tests that share ranks need one worker. One alone would take longest by far.
    for item in items:
        names = getattr(item, "fixturenames", ())
        if "ranks" in names or any(name.startswith("kept_") for name in names):
            item.add_marker(pytest.mark.xdist_group(f"ranks{item.module.__name__ in APART:d}"))


# Every run puts these on the stand-in for NCCL too.
ALWAYS_ON_NCCL = {"test_exchange", "test_overlap", "test_contrastive_ranks"}


def pytest_generate_tests(metafunc):
    if "on_backend" in metafunc.fixturenames:
        marks = [pytest.mark.nccl]
        is_slow = metafunc.definition.get_closest_marker("slow_on_nccl")
        marks += [pytest.mark.long] * bool(
            is_slow or metafunc.module.__name__ not in ALWAYS_ON_NCCL
        )
        gloo_only = metafunc.definition.get_closest_marker("gloo_only")
        backends = ["gloo"] if gloo_only else ["gloo", pytest.param("nccl", marks=marks)]
        metafunc.parametrize("on_backend", backends, indirect=True)


class KeptPool:
    def __init__(self, size):
        self.stack = contextlib.ExitStack()
        self.ranks = self.stack.enter_context(rank_pool.start(size))
        self.ranks.run(jobs.join)
        self._ids = self.ranks.run(os.getpid)

    def send(self, number):
        for process_id in () if self.ranks.broken else self._ids:
            os.kill(process_id, number)


@pytest.fixture(scope="session")
def pools():
    kept = {}
    yield kept
    for pool in kept.values():
        pool.stack.close()


@pytest.fixture
def awake(pools):
    yield pools
    # Every Gloo group has a thread that polls, so idle ranks would keep a core busy.
    for pool in pools.values():
        pool.send(signal.SIGSTOP)


@pytest.fixture
def until_the_end():
    with contextlib.ExitStack() as stack:
        yield stack


# It needs the ranks when the test has ended, so it must end before those two fixtures.
@pytest.fixture
def on_backend(request, awake, until_the_end):
    """Puts a pool of ranks on Gloo, or on the stand-in for NCCL, until the test ends."""
    on_stand_in = set()

    def put(pool):
        if request.param == "nccl" and pool not in on_stand_in:
            on_stand_in.add(pool)
            pool.run(nccl_stand_in.start)
        return pool

    yield put
    faults = [pool.run(nccl_stand_in.stop) for pool in on_stand_in if not pool.broken]
    assert not any(map(any, faults)), faults


@pytest.fixture
def ranks(awake, on_backend):
    """ranks(n) gives n ranks that have joined. They are kept for later tests, unless one failed."""

    def of_size(size):
        if size in awake and awake[size].ranks.broken:
            awake.pop(size).stack.close()
        if size not in awake:
            awake[size] = KeptPool(size)
        awake[size].send(signal.SIGCONT)
        return on_backend(awake[size].ranks)

    return of_size


@pytest.fixture
def new_ranks(until_the_end, on_backend):
    """new_ranks(n) gives n ranks that have not joined, for a test that changes them for good."""
    return lambda size: on_backend(until_the_end.enter_context(rank_pool.start(size)))


@pytest.fixture(scope="module")
def kept_pools():
    """Ranks that are sharded over all, by their number. One that has failed is replaced."""
    with contextlib.ExitStack() as stack:
        yield {}, stack


def sharded_pool(kept_pools, size):
    pools, stack = kept_pools
    if size not in pools or pools[size].broken:
        # Idle ranks keep a core busy.
        stack.close()
        pools.clear()
        pools[size] = stack.enter_context(rank_pool.start(size))
        pools[size].run(test_sharding.join, {"dp_degree": 1, "sharding_degree": size})
    return pools[size]


@pytest.fixture
def two(kept_pools, on_backend):
    return on_backend(sharded_pool(kept_pools, 2))


@pytest.fixture
def four(kept_pools, on_backend):
    return on_backend(sharded_pool(kept_pools, 4))
