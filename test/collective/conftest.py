import contextlib
import os
import signal

import jobs
import pytest

from benchmarks import ranks as rank_pool


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # One worker runs them all, so that they share their ranks.
    for item in items:
        if item.path.parent.name == "collective":
            item.add_marker(pytest.mark.xdist_group("ranks"))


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
def ranks(pools):
    """ranks(n) gives n ranks that have joined. They are kept for later tests, unless one failed."""

    def of_size(size):
        if size in pools and pools[size].ranks.broken:
            pools.pop(size).stack.close()
        if size not in pools:
            pools[size] = KeptPool(size)
        pools[size].send(signal.SIGCONT)
        return pools[size].ranks

    yield of_size
    # Every Gloo group has a thread that polls, so idle ranks would keep a core busy.
    for pool in pools.values():
        pool.send(signal.SIGSTOP)
