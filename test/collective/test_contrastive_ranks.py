"""The contrastive loss on real ranks, against one process with the whole batch."""

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from test_wrappers import kept

import reference
from paddle_ext.distributed._comm import mesh
from paddle_ext.distributed._comm.channel import Channel
from paddle_ext.nn import _strip, contrastive_loss
from paddle_ext.optimizer import BinarySGD
from reference import assert_near, clip_loss, pairs
from towers import Towers, loss_and_gradients, tower_inputs, tower_reference


def own(counts, *arrays):
    return [np.split(x, np.cumsum(counts))[dist.get_rank()] for x in arrays]


def solved(counts, features, scale, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_strip, "_CPU_TILE", 16)
        return loss_and_gradients(*own(counts, *features), scale, **options)


def merged(results):
    """As data parallelism would average them."""
    losses, images, texts, scales = zip(*results, strict=True)
    assert len(set(losses)) == len(set(scales)) == 1
    return losses[0], *(np.concatenate(x) / len(results) for x in (images, texts)), scales[0]


@pytest.mark.parametrize("scale", [14.3, 100.0])
@pytest.mark.parametrize(
    "counts",
    [(40,), (20, 20), (1, 37), (19, 19, 19), (33, 0, 6), (17,) * 4, (5, 40, 1, 18), (0, 0, 1, 0)],
    ids=str,
)
def test_the_ranks_equal_one_process(ranks, counts, scale):
    features = pairs(0, sum(counts), 64, noise=4.0)
    results = ranks(len(counts)).run(solved, counts, features, scale, {})
    assert_near(merged(results), clip_loss(*features, scale))


@pytest.mark.parametrize(
    ("dtype", "wire", "tolerance"),
    [
        ("float64", None, 1e-12),
        ("float16", None, 2e-3),
        ("bfloat16", None, 1e-2),
        ("float32", "float16", 1e-3),
        ("float32", "bfloat16", 1e-2),
    ],
)
@pytest.mark.parametrize("counts", [(30, 21, 9), (12, 12, 12, 7)], ids=str)
def test_other_types_give_the_loss_of_the_rounded_texts(ranks, counts, dtype, wire, tolerance):
    image, text = pairs(0, sum(counts), 64, dtype, noise=4.0)
    options = {"dtype": dtype, "wire_dtype": wire}
    found = merged(ranks(len(counts)).run(solved, counts, (image, text), 100.0, options))
    wanted = clip_loss(image, reference.rounded(text, wire or dtype), 100.0)
    assert_near(found[::3], wanted[::3], min(tolerance, 1e-5))
    assert_near(found[1:3], wanted[1:3], tolerance)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_gradients_of_any_size_survive_a_float16_wire(ranks, size):
    image, text = pairs(0, 40, 16, "float16")
    features, options = (image * size, text), {"wire_dtype": "float16"}
    results = ranks(2).run(solved, (20, 20), features, 3 / size, options)
    assert_near(merged(results), clip_loss(*features, 3 / size), 1e-3)


def test_gradients_far_below_float16_arrive_as_zeros(ranks):
    features, options = pairs(0, 100, 64, noise=0.5), {"wire_dtype": "float16"}
    _, _, by_text, _ = merged(ranks(2).run(solved, (50, 50), features, 100.0, options))
    assert np.abs(by_text).max() < 1e-12


def within_halves(features, gather):
    # As the two-level exchange makes them, since Paddle's own new_group races on Gloo.
    node = mesh.find_mesh(mesh.find_peers(None).replicas, 2).within.group
    options = {"group": node} if gather else {"gather": False}
    return solved([9] * 4, features, 10.0, options)


@pytest.mark.parametrize(("gather", "size"), [(True, 2), (False, 1)])
def test_the_negatives_can_be_limited_to_a_group_or_a_rank(ranks, gather, size):
    features = pairs(0, 36, 8)
    results = ranks(4).run(within_halves, features, gather)
    for first in range(0, 4, size):
        part = (x[9 * first : 9 * (first + size)] for x in features)
        assert_near(merged(results[first : first + size]), clip_loss(*part, 10.0))


def train(counts, wrapper):
    """Each step's parameters, loss and gradients."""
    model = Towers()
    if wrapper == "to_static":
        model = paddle.jit.to_static(model, full_graph=True)
    if wrapper == "compressed":
        optimizer = BinarySGD(0.05, parameters=model.parameters())
    else:
        model = paddle.DataParallel(model)
        optimizer = paddle.optimizer.SGD(0.5, model.parameters())
    params, steps = model.parameters(), []
    for step in range(4):
        inputs = own(counts, *tower_inputs(step, sum(counts)))
        (loss := model(*map(paddle.to_tensor, inputs))).backward()
        steps.append(([p.numpy() for p in params], loss.item(), [p.grad.numpy() for p in params]))
        optimizer.step()
        optimizer.clear_grad()
    kept.append(model)
    return steps


@pytest.mark.parametrize("wrapper", ["DataParallel", "to_static", "compressed"])
def test_training_follows_the_whole_batchs_gradient(ranks, wrapper):
    counts = (7, 3, 12)
    for step, by_rank in enumerate(zip(*ranks(3).run(train, counts, wrapper), strict=True)):
        params, losses, grads = zip(*by_rank, strict=True)
        jobs.assert_replicas(params, params[0])
        means = [np.mean(one, axis=0) for one in zip(*grads, strict=True)]
        wanted = tower_reference(params[0], *tower_inputs(step, sum(counts)))
        assert_near([losses[0], *means], wanted)


def disagree(odd_one):
    arguments = {"width": 8, "texts": 4, "dtype": "float32", "scale": 10.0, "wire": None}
    width, texts, dtype, scale, wire = (
        arguments | odd_one if dist.get_rank() == 1 else arguments
    ).values()
    with pytest.raises(ValueError) as caught:
        features = paddle.ones([4, width], dtype), paddle.ones([texts, width], dtype)
        contrastive_loss(*features, scale, wire_dtype=wire)
    return str(caught.value)


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        ({"width": 9}, "the width: rank 0 has 8, but rank 1 has 9"),
        ({"dtype": "float16"}, "type: rank 0 has float32, but rank 1 has float16"),
        ({"dtype": "int64"}, "On rank 1, image_features must be of a floating type"),
        ({"texts": 5}, "On rank 1, image_features and text_features must have the same shape"),
        ({"scale": 11.0}, "logit_scale: rank 0 has 10.0, but rank 1 has 11.0"),
        ({"wire": "bfloat16"}, "wire_dtype: rank 0 has float32, but rank 1 has bfloat16"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(ranks, odd_one, message):
    assert all(message in text for text in ranks(3).run(disagree, odd_one))


def frozen_on_the_first_rank(features):
    image, text = (paddle.to_tensor(x, "float32") for x in own([5, 5], *features))
    text.stop_gradient = dist.get_rank() == 0
    loss = contrastive_loss(image, text, 10.0)
    return None if text.stop_gradient else paddle.grad(loss, text)[0].numpy()


def test_a_rank_that_needs_no_gradient_still_serves_the_others(ranks):
    features = pairs(0, 10, 8)
    _, found = ranks(2).run(frozen_on_the_first_rank, features)
    assert_near([found / 2], [clip_loss(*features, 10.0)[2][5:]])


def payload(wire):
    """Bytes that this rank gives its collectives for each other rank."""
    sent = []

    def count(patch, owner, name, parts):
        method = getattr(owner, name)

        def counted(channel, x, *rest):
            sent.append(np.asarray(x).nbytes // parts)
            return method(channel, x, *rest)

        patch.setattr(owner, name, counted)

    # The first call connects the ranks.
    loss_and_gradients(*pairs(0, 4, 8), 10.0)
    with pytest.MonkeyPatch.context() as patch:
        count(patch, Channel, "gather_bytes", 1)
        count(patch, Channel, "all_gather", 1)
        count(patch, Channel, "all_to_all", dist.get_world_size())
        loss_and_gradients(*pairs(0, 64, 512), 10.0, wire_dtype=wire)
    return sum(sent)


@pytest.mark.parametrize(("wire", "size"), [(None, 4), ("float16", 2)])
def test_the_traffic_is_that_of_gathering_both_towers_once(ranks, wire, size):
    assert all(1 < sent / (2 * 64 * 512 * size) < 1.02 for sent in ranks(4).run(payload, wire))
