import contextlib

import jobs
import pytest

from benchmarks import ranks as rank_pool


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
