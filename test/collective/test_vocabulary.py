"""Under `compress`, each row of a vocabulary matrix gives Adam's v its own share of the norm."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import reference
from flows import in_mode
from paddle_ext.distributed import compress

SHAPE, BETA2, CLIP, STEPS = (2**14, 260), 0.9, 5.0, 3


def gradient(step, rank):
    """A few rows are far above the others, and others in each step and on each rank."""
    random = np.random.default_rng([step, rank])
    sizes = np.exp(2 * random.standard_normal((SHAPE[0], 1), np.float32))
    sizes[:3] = 0
    return sizes * random.standard_normal(SHAPE, np.float32)


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.other = (self.create_parameter(s) for s in (SHAPE, (8, 8)))

    def forward(self, slope):
        return (self.words * slope).sum() + 0 * self.other.sum()


def train(wrapped, per_node):
    """Each step's decoded and clipped gradient, by rows, and then what it added to v."""
    with in_mode("dynamic"):
        model, clip = Model(), paddle.nn.ClipGradByGlobalNorm(CLIP)
        network = paddle.DataParallel(model) if wrapped else model
        optimizer = paddle.optimizer.AdamW(
            beta2=BETA2, parameters=model.parameters(), grad_clip=clip
        )
        steps, before = [], 0
        with compress(network, optimizer, ranks_per_node=per_node):
            for step in range(STEPS):
                network(paddle.to_tensor(gradient(step, dist.get_rank()))).backward()
                optimizer.step()
                v = optimizer._get_accumulator("moment2", model.words).numpy().mean(1, np.float64)
                squares = np.square(model.words.grad.numpy()).mean(1, np.float64)
                steps.append((squares, (v - BETA2 * before) / (1 - BETA2)))
                before = v
                optimizer.clear_grad()
        return np.array(steps)


def shares(mean_squares):
    squares = reference.nearest_unit(mean_squares) ** 2
    return squares / squares.sum()


def test_v_follows_the_reference(ranks):
    for step, (decoded, added) in enumerate(ranks(2).run(train, False, 1)[0]):
        own = [np.square(gradient(step, rank)).mean(1, np.float64) for rank in range(2)]
        true = shares(np.mean([reference.nearest_unit(one) ** 2 for one in own], 0))
        # The clip leaves the true norm at CLIP. It also scales what was rounded, by any factor.
        wanted = (true * CLIP**2 / SHAPE[1]).clip(decoded / 20, decoded)
        assert not added[:3].any()
        errors = np.log2(added[3:] / wanted[3:])
        assert abs(np.median(errors)) < 0.1
        # The decoded rows' squares are rounded too, by up to 1.25^2.
        assert np.quantile(abs(errors), 0.99) < np.log2(1.25**2) + 0.1


@pytest.mark.parametrize(("size", "per_node"), [(2, 1), (3, 1), (4, 2)])
def test_all_ranks_get_the_same_bits_with_and_without_overlap(ranks, size, per_node):
    first, *others = (
        result for wrapped in (False, True) for result in ranks(size).run(train, wrapped, per_node)
    )
    assert all(np.array_equal(first, other) for other in others)
