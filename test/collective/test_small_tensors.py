"""Small and thin tensors: what they save, and how their units travel."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flows import in_mode, snapshot, value
from paddle_ext.distributed import compress
from paddle_ext.distributed._core import metadata


def train(shapes, grad_of, steps, resumes_at=None, frozen=(), per_node=None):
    """The weights, and the bytes of each step."""
    with in_mode("dynamic"):
        ones = paddle.nn.initializer.Constant(1)
        params = [paddle.create_parameter(s, "float32", default_initializer=ones) for s in shapes]
        base = [paddle.create_parameter(s, "float32", default_initializer=ones) for s in frozen]
        for i, param in enumerate(base):
            param.stop_gradient = i != dist.get_rank() - 1 or len(base) == 1
        optimizer = paddle.optimizer.AdamW(0.01, parameters=params + base, weight_decay=0.0)
        with compress(
            paddle.nn.ParameterList(params + base), optimizer, ranks_per_node=per_node
        ) as exchange:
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
def test_a_lora_of_rank_8_sends_16_times_fewer_bytes(ranks, width):
    shapes = [(width, 8), (8, width)] * 8
    (weights, sent), (others, _) = ranks(2).run(train, shapes, zero_at_first, 7)
    assert 4 * 16 * 8 * width >= 16 * sent[-1]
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


def uneven_columns(grad, *_):
    """Every third has no gradient, and the others lie up to a million times apart."""
    columns = np.arange(grad.shape[1])
    return (grad + 3) * (columns % 3 > 0) * 10.0 ** -(columns % 7)


@pytest.mark.parametrize(("size", "per_node"), [(2, None), (3, None), (4, 2)])
def test_adam_moves_a_thin_matrixs_small_columns_as_far_as_its_large(ranks, size, per_node):
    results = ranks(size).run(train, [(8, 1000), (70, 3)], uneven_columns, 30, None, (), per_node)
    (weight, _), columns = results[0][0], np.arange(1000)
    np.testing.assert_equal([weights for weights, _ in results], [results[0][0]] * size)
    assert (weight[:, ::3] == 1).all()
    moved = [np.mean(1 - weight[:, (columns % 3 > 0) & (columns % 7 == n)]) for n in range(7)]
    # A narrow code is off by up to one step of the series 1, 1.5, 2, 3.
    assert max(moved) < 1.5 * min(moved)


@settings(deadline=None, max_examples=50, derandomize=True)
@given(st.integers(8, 255), st.integers(0, 247), st.integers(0, 2**32))
def test_a_narrow_code_is_off_by_at_most_half_a_step_and_zero_stays_zero(largest, span, seed):
    random = np.random.default_rng(seed)
    codes = random.integers(max(largest - span, 8), largest + 1, 3 * metadata.RUN)
    codes[(random.random(len(codes)) < 0.2) | (np.arange(len(codes)) < metadata.RUN)] = 0
    with in_mode("dynamic"):
        message = metadata.packed(paddle.to_tensor(codes.astype(np.uint8)))
        found = metadata.unpacked(message).numpy().astype(int)
    assert message.shape == [3 * metadata.PACKED_RUN]
    np.testing.assert_array_equal(found == 0, codes == 0)
    assert np.abs(found - codes).max() <= -(-span // 14) // 2
