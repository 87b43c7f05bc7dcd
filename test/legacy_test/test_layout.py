"""Where blocks lie among the packets, and which way the folders of distributed/ depend."""

import re
from pathlib import Path

import numpy as np
import pytest

from paddle_ext.distributed._core import layout
from paddle_ext.distributed._core.codec import BLOCK, blocks_of

DISTRIBUTED = Path(__file__).parents[2] / "python/paddle_ext/distributed"


def drawn(seed):
    random = np.random.default_rng(seed)
    numels = random.integers(1, 10 ** random.integers(2, 5), random.integers(1, 20))
    return random, numels, int(random.integers(1, 7))


@pytest.mark.parametrize("seed", range(20))
def test_an_early_bucket_of_a_sharded_job_loads_all_owners_alike(seed):
    random, _, size = drawn(seed)
    numels, owners = random.integers(50, 100, 400), np.arange(400) % size
    cuts = list(layout.even_cuts(numels, owners, size, least=2000))
    assert [cut.start for cut in cuts] == [0, *(cut.stop for cut in cuts[:-1])]
    assert numels[cuts[-1].stop :].sum() < 3000
    assert len(cuts) > 3
    assert all(numels[cut].sum() >= 2000 for cut in cuts[:-1])
    assert all(layout.are_even(np.bincount(owners[cut], numels[cut], size)) for cut in cuts)


def slots_of_each(slots):
    return [first + np.arange(blocks_of(n)) for n, first in zip(*slots[:2], strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_in_a_round_robin_each_block_has_its_own_slot_and_keeps_its_owner(seed):
    random, numels, size = drawn(seed)
    first_shards = random.integers(size, size=len(numels))
    slots = layout.round_robin(numels, first_shards, size)
    taken = np.concatenate(slots_of_each(slots))
    assert len(set(taken)) == len(taken) and taken.max() < size * slots.row_length
    np.testing.assert_array_equal(slots.first % size, first_shards)


@pytest.mark.parametrize("seed", range(20))
def test_a_sharded_jobs_buckets_cover_the_rows_once_and_hold_each_tensor_in_time(seed):
    random, numels, size = drawn(seed)
    rows, limit = np.sort(random.integers(size, size=len(numels))), int(random.integers(1, 9000))
    slots = layout.by_owner(numels, rows)
    buckets = list(layout.columns(slots, size, limit))
    assert [0] + [one.end for one in buckets] == [one.begin for one in buckets] + [slots.row_length]
    for i, own in enumerate(slots_of_each(slots)):
        assert set(own // slots.row_length) == {rows[i]}
        (starts,), (ends,) = ([x for x in buckets if mask(x)[i]] for mask in (_starting, _ending))
        assert starts.begin <= own[0] % slots.row_length < starts.end
        assert ends.begin <= own[-1] % slots.row_length < ends.end
    for one in buckets:
        blocks = one.end - one.begin
        assert blocks * BLOCK * size <= limit or blocks <= blocks_of(numels[one.ending].min())


def _starting(columns):
    return columns.starting


def _ending(columns):
    return columns.ending


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("_comm", r"distributed\._core|distributed\._hooks|optimizer"),
        ("_core", r"distributed\._hooks|optimizer|all_reduce"),
    ],
)
def test_a_folder_imports_nothing_from_above(folder, forbidden):
    paths = list((DISTRIBUTED / folder).glob("*.py"))
    imports = [x for path in paths for x in re.findall(r"(?m)^\s*from .*", path.read_text())]
    assert imports and not [line for line in imports if re.search(forbidden, line)]
