"""Small and thin tensors: what they save, and which of them keep their units."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from flows import in_mode, snapshot, value
from paddle_ext.distributed import compress
from paddle_ext.distributed._exchange import evenness


def train(shapes, grad_of, steps, resumes_at=None, frozen=()):
    """The weights, and the bytes of each step."""
    with in_mode("dynamic"):
        ones = paddle.nn.initializer.Constant(1)
        params = [paddle.create_parameter(s, "float32", default_initializer=ones) for s in shapes]
        base = [paddle.create_parameter(s, "float32", default_initializer=ones) for s in frozen]
        for i, param in enumerate(base):
            param.stop_gradient = i != dist.get_rank() - 1 or len(base) == 1
        optimizer = paddle.optimizer.AdamW(0.01, parameters=params + base, weight_decay=0.0)
        with compress(paddle.nn.ParameterList(params + base), optimizer) as exchange:
            sent = [0]
            for step in range(steps):
                if step == resumes_at:
                    exchange.set_state_dict(snapshot(exchange.state_dict()))
                rng = np.random.default_rng((step, dist.get_rank()))
                grads = (grad_of(rng.normal(size=shape), step, params) for shape in shapes)
                pairs = zip(params, grads, strict=True)
                sum((p * paddle.to_tensor(g, "float32")).sum() for p, g in pairs).backward()
                optimizer.step()
                optimizer.clear_grad()
                sent.append(exchange.stats.bytes_sent)
        return list(map(value, params)), np.diff(sent)


def zero_at_first(grad, step, _):
    return grad * (step > 2)


@pytest.mark.parametrize("width", [128, 768])
def test_a_lora_of_rank_8_sends_22_times_fewer_bytes(ranks, width):
    shapes = [(width, 8), (8, width)] * 8
    (weights, sent), (others, _) = ranks(2).run(train, shapes, zero_at_first, 7)
    assert 4 * 16 * 8 * width >= 22 * sent[-1]
    np.testing.assert_equal(weights, others)
    np.testing.assert_equal(ranks(2).run(train, shapes, zero_at_first, 7, 5)[0][0], weights)


@pytest.mark.parametrize(
    ("shapes", "sums"),
    [([(256,)] * 15, 15 * 64), ([(256,)] * 16, 16 * 16), ([(256,)] * 15 + [(2**19,)], 16 * 64)],
)
def test_only_a_model_of_many_small_tensors_has_short_sketches(ranks, shapes, sums):
    _, sent = ranks(2).run(train, shapes, zero_at_first, 7)[0]
    beside_packets = sent[-1] - 34 * sum(numel for (numel,) in shapes) // 256
    assert 0 <= beside_packets - 2 * sums < 200


def test_frozen_weights_count_for_the_sketches_only_if_some_rank_trains_them(ranks):
    def last_step(*frozen):
        return ranks(2).run(train, [(256,)] * 16, zero_at_first, 7, None, frozen)[0][1][-1]

    assert last_step((2**20,)) == last_step()
    # The second rank has not frozen the first of these.
    assert last_step((2**20,), (5,)) == last_step() + 16 * 2 * (64 - 16)


def an_idle_row(grad, *_):
    grad[3] = 0
    return grad


def rare_classes(grad, *_):
    return grad * np.where(np.arange(grad.shape[1]) % 16, 1e-3, 1)


def rare_classes_later(grad, step, _):
    return rare_classes(grad) if step > 10 else grad


def a_row_is_pruned(grad, step, params):
    if step == 4:
        params[0].detach()[3] = 0
    return an_idle_row(grad) if step >= 4 else grad


@pytest.mark.parametrize(
    ("grad_of", "steps", "has_units"),
    [
        (zero_at_first, 7, False),
        (an_idle_row, 7, True),
        (rare_classes, 7, True),
        (rare_classes_later, 20, False),
        (rare_classes_later, 512, True),
        (zero_at_first, 512, False),
        (a_row_is_pruned, 7, True),
    ],
)
def test_a_thin_matrix_keeps_the_units_that_it_needs(ranks, grad_of, steps, has_units):
    (weight,), sent = ranks(2).run(train, [(8, 1024)], grad_of, steps)[0]
    assert (sent[-1] > 32 * 34 + 1032) == has_units
    assert grad_of is not an_idle_row or (weight[3] == 1).all()


def test_an_element_is_compared_with_its_own_block():
    judged = evenness.Evenness()
    # Two rows of 512 columns, whose units are 1 or 1/1024: in runs of a block, and in turns.
    judged.judge(1, np.uint8([128, 128, *[128] * 256, *[108] * 256]), 512)
    judged.judge(2, np.uint8([128, 128, *[128, 108] * 256]), 512)
    assert (judged.even, judged.uneven) == ({1}, {2})
