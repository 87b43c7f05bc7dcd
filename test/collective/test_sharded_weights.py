"""In a sharded job the parameters are the model, whatever a script reads, writes or saves."""

import copy
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import test_scripts
from jobs import assert_replicas
from sharded_jobs import (
    FLAGS,
    SHAPES,
    STEPS,
    Training,
    assert_moved_alike,
    flat,
    in_a_thread,
    saved,
    through_a_file,
    trained,
    write,
)

from benchmarks.fleet_on_cpu import configure
from benchmarks.scripts.job import COMPRESS, DENSE, job
from paddle_ext._paddle import any_optimizer, process_groups
from paddle_ext.distributed._core.resharding import LAYOUT
from paddle_ext.monitor import GradientMonitor
from reference import randoms

SPLIT = ("split_param",)
both_forms = pytest.mark.parametrize("flags", [(), SPLIT], ids=["whole", "split"])


def assert_all_equal(results):
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])


# Reading.


def reads(flags):
    with Training(COMPRESS, flags) as training:
        model = training.run(range(5)).model
        with mock.patch.object(process_groups, "start", side_effect=AssertionError):
            ways = [
                [param.numpy() for param in model],
                [np.array(param) for param in model],
                [(param * 1).numpy() for param in model],
                [param.cpu().clone().numpy() for param in model],
                [param.numpy() for param in copy.deepcopy(model)],
                [saved(model)],
                [in_a_thread(lambda: saved(model))],
            ]
            training.exchange.close()
        ways.append([saved(model)])
        return [np.concatenate(way, None) for way in ways]


@both_forms
def test_every_way_of_reading_gives_the_same_and_sends_nothing(two, flags):
    first, second = two.run(reads, flags)
    assert_all_equal(first + second)


def reads_during_the_update():
    with Training(COMPRESS, SPLIT) as training:
        model, found = training.run(range(4)).model, []
        update, before = training.inner._apply_optimize, saved(model)

        def update_and_read(*arguments, **options):
            update(*arguments, **options)
            found.append(in_a_thread(lambda: saved(model)))

        with mock.patch.object(training.inner, "_apply_optimize", update_and_read):
            training.run([4])
        return [before, *found]


def test_a_thread_does_not_see_an_update_that_has_yet_to_travel(two):
    first, second = two.run(reads_during_the_update)
    assert len(first) == 2
    assert_all_equal(first + second)


def casts_and_closes():
    with Training(COMPRESS, (), "bfloat16") as training:
        before = flat(training.run(range(5)).model)
        training.model.to(dtype="float32")
    return [before, saved(training.model)]


def test_a_model_that_is_cast_keeps_its_values(two):
    first, second = two.run(casts_and_closes)
    assert_all_equal(first + second)


def merges_an_adapter(flags):
    with Training(COMPRESS, flags) as training:
        model = training.run(range(2)).model
        base, adapter = model[2], model[1]
        base.stop_gradient = True
        before = training.run(range(2, 5)).model[2].numpy()
        change = adapter.detach().mean()
        base.set_value(base.detach() + change)
        if dist.get_rank() == 0:
            np.testing.assert_array_equal(through_a_file(model)["2"], before + change.numpy())
        base.set_value(base.detach() - adapter.detach().mean())
        return before, training.run(range(5, 7)).model[2].numpy()


@both_forms
def test_an_adapter_that_is_merged_for_a_save_comes_out_again(two, flags):
    (before, first), (_, second) = two.run(merges_an_adapter, flags)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, before, 0, 1e-7)


def exports(folder):
    configure("sharding_configs", **dict.fromkeys(FLAGS, False))
    with job(COMPRESS) as own:
        model = own.wrap(network := own.mlp())
        test_scripts.train(own, model, own.optimizer(model), range(4))
        x, exported = paddle.ones([1, 64]), None
        if dist.get_rank() == 0:
            paddle.jit.save(copy.deepcopy(network), str(folder / "copy"), [x])
            paddle.jit.save(network, str(folder / "itself"), [x])
            exported = [paddle.jit.load(str(folder / one))(x).numpy() for one in ("copy", "itself")]
        return exported, network(x).numpy()


def test_an_exported_model_computes_what_the_ranks_do(two, tmp_path):
    (exported, _), (_, wanted) = two.run(exports, tmp_path)
    assert_replicas([[one] for one in exported], [wanted], 1e-6)


# Writing.


def changes(flags, dtype, how):
    """With a rate of 0, so that only the exchange could move what was written."""
    with Training(COMPRESS, flags, dtype) as training:
        model = training.run(range(3)).model
        earlier = copy.deepcopy(model.state_dict())
        training.run(range(3, 6)).inner.set_lr(0.0)
        masks = [x > 0 for x in randoms(7, SHAPES)]
        if how == "load":
            model.set_state_dict(earlier)
        elif how == "prune" or dist.get_rank() == 1:
            write(model, lambda i, x: x * masks[i])
        return saved(model), saved(training.run([6, 7]).model)


@pytest.mark.parametrize("how", ["load", "prune"])
@pytest.mark.parametrize(("flags", "dtype"), [((), "float32"), (SPLIT, "bfloat16")], ids=str)
def test_what_a_script_writes_is_the_new_weight(two, flags, dtype, how):
    first, second = two.run(changes, flags, dtype, how)
    assert_all_equal([*first, *second])


def test_where_only_one_rank_writes_each_owner_decides(two):
    (kept, first), (pruned, second) = two.run(changes, (), "float32", "on one")
    np.testing.assert_array_equal(first, second)
    assert 0.15 < np.mean(first == 0) < 0.35
    assert not pruned[first == 0].any()
    np.testing.assert_allclose(first[first != 0], kept[first != 0], 0, 0.05)


def writes_under_stocks_masters():
    """Stock makes masters only on a GPU, and there its update starts from them."""
    with Training(COMPRESS, name="SGD") as training:
        model, masters = training.run(range(3)).model, training.inner._master_weights
        own = any_optimizer.params(training.inner)
        masters.update({param.name: param.detach().clone() for param in own})
        write(model, lambda _, x: np.full_like(x, 5))
        training.run([3])
        return flat(masters.values())


def test_a_write_reaches_stocks_master_weights(two):
    for masters in two.run(writes_under_stocks_masters):
        np.testing.assert_array_equal(masters, 5)


def edits_in_every_step(way, how):
    with Training(way, SPLIT) as training:
        for step in range(3 * STEPS):
            training.run([step])
            write(training.model, lambda _, x: x.clip(-0.3, 0.3) if how == "clamp" else x * 0.999)
        return saved(training.model), way == COMPRESS and training.exchange.stats.bytes_sent


def never_edits():
    with Training(COMPRESS, SPLIT) as training:
        return training.run(range(3 * STEPS)).exchange.stats.bytes_sent


@pytest.mark.parametrize("how", ["clamp", "decay"])
def test_an_edit_in_every_step_is_saved_as_it_is_and_costs_no_bytes(two, how):
    (wanted, _), _ = two.run(edits_in_every_step, DENSE, how)
    (found, sent), _ = two.run(edits_in_every_step, COMPRESS, how)
    assert_moved_alike(found, wanted)
    assert how != "clamp" or np.abs(found).max() <= np.float32(0.3)
    assert sent < 1.02 * two.run(never_edits)[0]


def prunes_a_few(flags):
    """From then on they get no gradient."""
    with Training(COMPRESS, flags, name="SGD") as training:
        weight, mask = training.model[2], training.model.masks[2]
        training.run(range(4))
        mask[31, 7] = mask[39, 49] = 0
        write(training.model, lambda i, x: x * mask if i == 2 else x)
        training.run(range(4, 8))
        return weight.astype("float32").numpy() == 0, mask == 0


@both_forms
def test_a_few_pruned_weights_stay_zero(two, flags):
    for are_zero, are_pruned in two.run(prunes_a_few, flags):
        np.testing.assert_array_equal(are_zero, are_pruned)


def freezes(folder):
    with Training(COMPRESS, SPLIT) as training:
        monitor = GradientMonitor(training.model, folder).attach(training.optimizer)
        frozen = training.run(range(4)).model[2]
        monitor.detach()
        frozen.stop_gradient, before = True, frozen.numpy()
        training.run(range(4, 6))
        return [before, frozen.numpy()]


def test_a_frozen_weight_stays(two, tmp_path):
    first, second = two.run(freezes, tmp_path)
    assert_all_equal(first + second)


def takes_tiny_steps(way):
    """Each is under float32's precision, and together they are far above it."""
    with Training(way, name="SGD", dtype="float64") as training:
        start = np.concatenate([param.numpy() for param in training.model], None)
        training.inner.set_lr(2e-9)
        training.run(range(100))
        return np.concatenate([param.numpy() for param in training.model], None) - start


def test_float64_weights_lose_no_small_update(two):
    (wanted, _), (found, _) = (two.run(takes_tiny_steps, way) for way in (DENSE, COMPRESS))
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


# Checkpoints.


def masters_and_weights(flags):
    with Training(COMPRESS, flags, "bfloat16") as training:
        training.run(range(6))
        held = {name: x.numpy() for name, x in training.inner._master_weights.items()}
        masters = through_a_file(training.optimizer)["master_weights"]
        return held, {name: np.array(x) for name, x in masters.items()}


@both_forms
def test_the_optimizer_saves_its_masters_as_they_are(two, flags):
    for held, in_the_file in two.run(masters_and_weights, flags):
        np.testing.assert_equal(in_the_file, held)


def resumed(first, second, flags, dtype, order):
    """`order` says which of the model, the optimizer and the exchange are loaded."""
    with Training(first, flags, dtype) as training:
        training.run(range(6))
        states = {name: through_a_file(getattr(training, name)) for name in order}
    with Training(second, flags, dtype) as training:
        for name, state in states.items():
            getattr(training, name).set_state_dict(state)
        return saved(training.run(range(6, STEPS)).model)


@pytest.mark.parametrize("ways", [(COMPRESS, DENSE), (DENSE, COMPRESS), (COMPRESS, COMPRESS)])
def test_a_checkpoint_resumes_either_way(two, ways):
    flags = SPLIT * (ways[0] == COMPRESS)
    (wanted, *_), _ = two.run(trained, DENSE, flags, "bfloat16")
    found, _ = two.run(resumed, *ways, flags, "bfloat16", ["model", "optimizer"])
    assert_moved_alike(found, wanted)


@pytest.mark.parametrize(
    ("flags", "dtype", "order"),
    [
        ((), "float32", ["model", "optimizer", "exchange"]),
        ((), "float16", ["exchange", "optimizer", "model"]),
        (SPLIT, "float32", ["exchange", "model", "optimizer"]),
        (SPLIT, "bfloat16", ["optimizer", "exchange", "model"]),
    ],
    ids=str,
)
def test_with_the_exchange_a_resumed_run_is_the_uninterrupted_one(two, flags, dtype, order):
    (wanted, *_), _ = two.run(trained, COMPRESS, flags, dtype)
    assert_all_equal([wanted, *two.run(resumed, COMPRESS, COMPRESS, flags, dtype, order)])


def loads_what_does_not_fit():
    with Training(COMPRESS, SPLIT) as training:
        exchange = training.run(range(4)).exchange
        own = through_a_file(exchange)
        key = next(key for key in own if key.endswith("weight_residual"))
        with pytest.raises(ValueError, match=f"lacks the key '{key}'"):
            exchange.set_state_dict({name: x for name, x in own.items() if name != key})
        np.testing.assert_equal(*(as_arrays(one) for one in (own, exchange.state_dict())))
        with pytest.warns(UserWarning, match="residuals start from zero"):
            exchange.set_state_dict(own | {LAYOUT: np.int32([3, 4, 1, 0, 0])})
        assert exchange.state_dict().keys() == {LAYOUT}
        with pytest.raises(NotImplementedError, match="own state_dict"):
            exchange.consolidated_state_dict()


def as_arrays(state):
    return {key: np.array(x) for key, x in state.items()}


def test_an_exchange_loads_whole_or_not_at_all(two):
    two.run(loads_what_does_not_fit)
