"""`stats` against the network interface's own count, for every kind of job."""

import contextlib
import os

import paddle
import pytest
from recipe_jobs import Pipeline, Pulls, Recipe, Stage1, Stage2Or3, make_optimizer
from test_recipes import EXPERTS, IN_NODES, PIPELINE, SHARDED, join

from benchmarks import hosts
from benchmarks import ranks as rank_pool
from benchmarks.scripts.job import DENSE, RUN

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="Network namespaces need root."),
]
_kept = contextlib.ExitStack()
_training = []


class Replicated(Recipe):
    def __init__(self, way, scale, **options):
        super().__init__(way, **options)
        self.begin()
        self.pulls = Pulls(scale=scale)
        self.model = paddle.DataParallel(self.pulls)
        self.optimizer = make_optimizer("AdamW", self.model.parameters())


def start(recipe, way, options):
    _kept.close()
    _training[:] = [_kept.enter_context(recipe(way, **{"scale": 8} | options).run(range(3)))]


def take_steps(way):
    """Returns the bytes that this rank has counted in them."""
    (training,) = _training
    before = 0 if way == DENSE else training.exchange.stats.bytes_sent
    training.run(range(3, 6))
    return 0 if way == DENSE else training.exchange.stats.bytes_sent - before


@contextlib.contextmanager
def four_ranks(topology):
    """Yields them, and what counts the bytes between the nodes. Four nodes share a loopback."""
    with hosts.two_hosts() as pair:
        used, interface = (pair, None) if topology["node_size"] == 2 else (pair[:1], "lo")
        pair[0].ip("link", "set", "lo", "mtu", "1500", "gso_max_segs", "1")
        with rank_pool.start(4 // len(used), used) as pool:
            pool.run(join, topology)
            yield pool, lambda: sum(host.bytes_sent(interface) for host in used)


def measure(pool, on_wire, recipe, way, options):
    pool.run(start, recipe, way, options)
    before = on_wire()
    counted = sum(pool.run(take_steps, way))
    return counted, on_wire() - before


@pytest.mark.parametrize(
    ("topology", "jobs"),
    [
        (
            {"node_size": 2, "dp_degree": 4},
            [(Replicated, {}), (Replicated, {"dense": ["experts"]})],
        ),
        (
            SHARDED,
            [
                (Stage1, {}),
                (Stage1, {"configs": {"split_param": False}}),
                (Stage1, {"name": "Muon"}),
            ],
        ),
        (EXPERTS, [(Stage1, {"dtype": "bfloat16"}), (Stage1, {"dense": ["experts"]})]),
        (
            IN_NODES,
            [(Stage1, {}), (Stage2Or3, {"level": "os_g"}), (Stage2Or3, {"level": "p_g_os"})],
        ),
        (PIPELINE, [(Pipeline, {}), (Pipeline, {"overlap": True})]),
    ],
    ids=["replicated", "sharded", "experts", "in nodes", "pipeline"],
)
def test_stats_are_within_a_tenth_of_the_interfaces_count(topology, jobs):
    with four_ranks(topology) as (pool, on_wire):
        found = [measure(pool, on_wire, recipe, RUN, options) for recipe, options in jobs]
    shares = [round(counted / sent, 3) for counted, sent in found]
    print(shares)
    assert all(0.9 <= share <= 1 for share in shares), shares


@pytest.mark.parametrize(
    ("topology", "options", "saving"),
    [(EXPERTS, {}, 24), (SHARDED | {"node_size": 1}, {"name": "Muon"}, 12)],
    ids=["experts", "Muon"],
)
def test_the_interface_carries_a_fraction_of_the_dense_jobs_bytes(topology, options, saving):
    with four_ranks(topology) as (pool, on_wire):
        dense, compressed = (
            measure(pool, on_wire, Stage1, way, options)[1] for way in (DENSE, RUN)
        )
    print(dense / compressed)
    assert dense >= saving * compressed
