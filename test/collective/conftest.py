import contextlib

import jobs
import pytest

from benchmarks import ranks as rank_pool


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # One worker runs them all, so that they share their ranks.
    for item in items:
        if item.path.parent.name == "collective":
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.fixture(scope="session")
def ranks():
    """ranks(n) gives n ranks that have joined. They are kept for later tests, unless one failed."""
    pools = {}

    def of_size(size):
        if size in pools and pools[size][0].broken:
            pools.pop(size)[1].close()
        if size not in pools:
            stack = contextlib.ExitStack()
            pools[size] = stack.enter_context(rank_pool.start(size)), stack
            pools[size][0].run(jobs.join)
        return pools[size][0]

    yield of_size
    for _, stack in pools.values():
        stack.close()
