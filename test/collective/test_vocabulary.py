"""Each token of a vocabulary matrix gives Adam's v its own share of the norm."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas

import reference
from flows import Replay, in_mode
from paddle_ext.distributed import compress
from paddle_ext.optimizer import BinaryAdamW

SHAPE, BETA2, CLIP, STEPS = (2**14 + 1, 260), 0.9, 5.0, 6


def gradient(step, rank, is_head):
    """A few tokens are far above the others, and others in each step and on each rank."""
    random = np.random.default_rng([step, rank])
    sizes = np.exp(2 * random.standard_normal((SHAPE[0], 1), np.float32))
    sizes[:3] = 0
    grad = sizes * (random.random(SHAPE, np.float32) - 0.5)
    # So the clip acts, but a compressed optimizer does not shrink the gradient before it encodes.
    grad *= 3 * CLIP / np.linalg.norm(grad)
    return np.ascontiguousarray(grad.T) if is_head else grad


class Model(paddle.nn.Layer):
    def __init__(self, shape):
        super().__init__()
        self.words, self.other = (self.create_parameter(s) for s in (shape, (8, 8)))

    def forward(self, slope):
        return (self.words * slope).sum() + 0 * self.other.sum()


def train(kind, is_head, wrapped=False, per_node=1):
    """By token: the square of each step's decoded and clipped gradient, and what v got for it."""
    with in_mode("dynamic"):
        model = Model(SHAPE[::-1] if is_head else SHAPE)
        network = paddle.DataParallel(model) if wrapped else model
        # Without a beta1, m is the gradient that the update has used.
        options = {"beta1": 0.0, "beta2": BETA2, "parameters": model.parameters()}
        options["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(CLIP)
        if kind == "compress":
            optimizer = paddle.optimizer.AdamW(**options)
            exchange = compress(network, optimizer, ranks_per_node=per_node)
        else:
            optimizer = BinaryAdamW(
                shard_moments=kind == "sharded", ranks_per_node=per_node, **options
            )
        steps, before, axis = [], 0, int(not is_head)
        for step in range(STEPS):
            network(paddle.to_tensor(gradient(step, dist.get_rank(), is_head))).backward()
            optimizer.step()
            state = (
                optimizer.consolidated_state_dict() if kind == "sharded" else optimizer.state_dict()
            )
            m, v = (state[f"{model.words.name}_moment{i}_0"].numpy() for i in (1, 2))
            v = v.mean(axis, np.float64)
            steps.append((np.square(m).mean(axis, np.float64), (v - BETA2 * before) / (1 - BETA2)))
            before = v
            optimizer.clear_grad()
        if kind == "compress":
            exchange.close()
        return np.array(steps)


def shares(mean_squares):
    squares = reference.nearest_unit(mean_squares) ** 2
    return squares / squares.sum()


@pytest.mark.parametrize(
    ("kind", "is_head", "size", "per_node"),
    [
        *((kind, is_head, 2, 1) for kind in ("compress", "whole") for is_head in (False, True)),
        ("sharded", True, 3, 1),
        ("sharded", False, 4, 2),
    ],
)
def test_v_follows_the_reference(ranks, kind, is_head, size, per_node):
    first, *others = ranks(size).run(train, kind, is_head, False, per_node)
    assert all(np.array_equal(first, other) for other in others)
    for step, (decoded, added) in enumerate(first):
        own = [np.square(gradient(step, rank, False)).mean(1, np.float64) for rank in range(size)]
        squares = np.array([reference.nearest_unit(one) ** 2 for one in own])
        if per_node > 1:
            squares = reference.nearest_unit(squares.reshape(-1, per_node, SHAPE[0]).mean(1)) ** 2
        # The clip leaves the true norm at CLIP.
        wanted = (shares(squares.mean(0)) * CLIP**2 / SHAPE[1]).clip(decoded / 20, decoded)
        wanted = wanted if step >= 5 else decoded
        assert not added[:3].any()
        # A mean square that lies at the edge of two codes may get either.
        assert np.quantile(abs(added[3:] / wanted[3:] - 1), 0.9) < 0.02


@pytest.mark.parametrize(("size", "per_node"), [(2, 1), (4, 2)])
def test_all_ranks_get_the_same_bits_with_and_without_overlap(ranks, size, per_node):
    first, *others = (
        result
        for wrapped in (False, True)
        for result in ranks(size).run(train, "compress", False, wrapped, per_node)
    )
    assert all(np.array_equal(first, other) for other in others)


def replay(mode, options):
    with in_mode(mode):
        one = Replay(lambda p: BinaryAdamW(parameters=p, **options), [np.zeros(SHAPE[::-1])])
        for step in range(2):
            one.step([gradient(step, dist.get_rank(), True)])
        return one.values()


@pytest.mark.parametrize(
    ("mode", "size", "options"),
    [("pir", 4, {"shard_moments": True, "ranks_per_node": 2}), ("pir", 2, {}), ("legacy", 1, {})],
    ids=str,
)
def test_a_program_gives_the_bits_of_dynamic_mode(ranks, mode, size, options):
    (wanted, *_), found = (ranks(size).run(replay, one, options) for one in ("dynamic", mode))
    assert_replicas(found, wanted, 0)
