"""`compress` around Paddle's own optimizers: the rule, faults and checkpoints."""

import contextlib
import warnings

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas, follow
from paddle.nn import ClipGradByGlobalNorm
from paddle.optimizer import SGD, Adam, AdamW, Lamb, Momentum, RMSProp
from test_faults import patchy_grads

import paddle_ext
import reference
from flows import assign, in_mode, snapshot, value
from paddle_ext.distributed import compress
from reference import randoms, stored

SHAPES = [(3,), (17, 31), (1,), (7, 256), (2500,), (), (1, 6, 5, 9)]
CODECS = {bits: name for name, bits in reference.BITS.items()}
ADAM = {"beta1": 0.8, "beta2": 0.9, "epsilon": 0.01}


class Job:
    """Each gradient comes from a backward pass, as the slope of a linear loss."""

    def __init__(self, make, options=(), dtype="float32", grouped=False, **compress_options):
        self.model, self.dtype = paddle.nn.ParameterList(), dtype
        zeros = paddle.nn.initializer.Constant()
        for x in randoms(50, SHAPES, dtype):
            param = paddle.create_parameter(x.shape, dtype, default_initializer=zeros)
            assign(param, stored(x, dtype))
            self.model.append(param)
        self.params = params = list(self.model)
        groups = [{"params": params[:2]}, {"params": params[2:], "beta2": 0.5}]
        self.optimizer = make(0.1, parameters=groups if grouped else params, **dict(options))
        self.exchange = compress(self.model, self.optimizer, **compress_options)

    def backward(self, grads):
        terms = [
            (param.astype("float32") * paddle.to_tensor(np.asarray(grad, "float32"))).sum()
            for param, grad in zip(self.params, grads, strict=True)
            if grad is not None
        ]
        if terms:
            sum(terms).backward()

    def run(self, steps, grads_of=jobs.grads):
        for step in steps:
            self.backward(grads_of(step, dist.get_rank(), SHAPES))
            self.optimizer.step()
            self.optimizer.clear_grad(set_to_zero=False)
        return [value(param) for param in self.params]


@contextlib.contextmanager
def job(*arguments, **options):
    with in_mode("dynamic"), (one := Job(*arguments, **options)).exchange:
        yield one


def train(make, options, steps=8, grads_of=jobs.grads, more=()):
    with job(make, options, **dict(more)) as one:
        return one.run(range(steps), grads_of)


def references(kind, codec="binary", **options):
    return jobs.placed([kind(x, codec, **options).under_compress() for x in randoms(50, SHAPES)])


@pytest.mark.parametrize(
    ("size", "per_node", "bits"), [(2, 1, 1), (3, 1, 1), (4, 1, 2), (4, 2, 1), (3, 1, 4), (2, 1, 4)]
)
def test_stock_adamw_with_clipping_follows_the_reference(ranks, size, per_node, bits):
    options = ADAM | {"grad_clip": ClipGradByGlobalNorm(5.0)}
    results = [
        values
        for bucket_numel in (2**24, 2000)
        for more in [{"bits": bits, "ranks_per_node": per_node, "bucket_numel": bucket_numel}]
        for values in ranks(size).run(train, AdamW, options, 8, jobs.grads, more)
    ]
    expected = references(reference.CompressedAdamW, CODECS[bits], ranks_per_node=per_node, **ADAM)
    assert_replicas(results, follow(expected, range(8), size, SHAPES, clip_norm=5.0))


class LayerwiseAdamW(AdamW):
    def _append_optimize_op(self, block, param_and_grad):
        return super()._append_optimize_op(block, param_and_grad)


@pytest.mark.parametrize("make", [AdamW, LayerwiseAdamW, paddle_ext.optimizer.AdamW])
def test_each_group_has_its_own_beta2(ranks, make):
    expected = references(reference.CompressedAdamW, **ADAM)
    for one in expected[2:]:
        one.beta2 = 0.5
    results = ranks(2).run(train, make, ADAM, 8, jobs.grads, {"grouped": True, "bits": 1})
    assert_replicas(results, follow(expected, range(8), 2, SHAPES))


@pytest.mark.parametrize(
    ("make", "more"),
    [(Adam, {}), (Adam, {"use_multi_tensor": True}), (paddle_ext.optimizer.Adam, {})],
)
def test_adams_l2_term_is_not_taken_for_noise(ranks, make, more):
    expected = references(reference.CompressedAdamW, weight_decay=0, **ADAM)
    for one in expected:
        one.l2 = 0.3
    results = ranks(2).run(train, make, ADAM | more | {"weight_decay": 0.3})
    assert_replicas(results, follow(expected, range(8), 2, SHAPES), 1e-4)


@pytest.mark.parametrize(("make", "momentum", "clip"), [(SGD, 0, None), (Momentum, 0.9, 5.0)])
def test_sgd_and_momentum_have_no_units(ranks, make, momentum, clip):
    results = ranks(3).run(train, make, {"grad_clip": clip and ClipGradByGlobalNorm(clip)})
    expected = references(reference.CompressedMomentum, momentum=momentum)
    assert_replicas(results, follow(expected, range(8), 3, SHAPES, clip_norm=clip))


OTHERS = ["Adadelta", "Adagrad", "Adamax", "ASGD", "Lamb", "NAdam", "RAdam", "RMSProp", "Rprop"]


def other_optimizer(name):
    """What it gives, and what it makes of the reference's decoded means with no exchange."""
    make = getattr(paddle.optimizer, name)
    compressed = train(make, {}, 4)
    exchanges = [reference.Exchange(s, "4-bit", units=True).under_compress() for s in SHAPES]
    jobs.placed(exchanges)

    def decoded(step, *_):
        grads = zip(*(jobs.grads(step, rank, SHAPES) for rank in range(2)), strict=True)
        for one in exchanges:
            one.careful = step < 2
        return [one.average(both) for one, both in zip(exchanges, grads, strict=True)]

    with job(make) as one:
        one.exchange.close()
        return compressed, one.run(range(4), decoded)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_optimizer_gets_the_mean_at_4_bits_and_is_left_alone(ranks, name):
    results = ranks(2).run(other_optimizer, name)
    assert_replicas([compressed for compressed, _ in results], results[0][1], 1e-4)


class OneNumberAdamW(AdamW):
    def _add_moments_pows(self, p):
        self._add_accumulator("moment2", p, shape=[1])
        super()._add_moments_pows(p)

    def _append_optimize_op(self, block, param_and_grad):
        param, grad = param_and_grad
        param.subtract_(grad)


class PlainSubclass(AdamW):
    def _create_accumulators(self, block, parameters):
        super()._create_accumulators(block, parameters)


def bytes_and_keys(make):
    with job(make) as one:
        one.run(range(2))
        before = one.exchange.stats.bytes_sent
        one.run([2])
        return (
            one.exchange.stats.bytes_sent - before,
            sorted(one.optimizer.state_dict()),
            type(one.optimizer),
        )


def stocks_keys():
    with job(AdamW) as one:
        one.exchange.close()
        one.run([0])
        return sorted(one.optimizer.state_dict())


def test_the_default_bits_follow_the_optimizer_which_keeps_its_class_and_keys(ranks):
    makers = AdamW, PlainSubclass, Lamb, OneNumberAdamW, RMSProp
    sent, keys, classes = zip(*(ranks(2).run(bytes_and_keys, m)[0] for m in makers), strict=True)
    blocks = 26
    # Three more planes of 32 bytes, and whole bytes for the thin matrices' codes.
    assert [(n - sent[0]) // blocks for n in sent] == [0, 0, 100, 100, 100]
    assert classes == makers
    assert keys[0] == keys[1] == ranks(2).run(stocks_keys)[0]


def half_precision(dtype):
    options = ADAM | {"multi_precision": True, "grad_clip": None}
    with job(paddle_ext.optimizer.AdamW, options, dtype) as one:
        one.run(range(4), lambda *key: randoms(key[:2], SHAPES, dtype))
        return [value(x) for x in one.optimizer.state_dict()["master_weights"].values()]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 1e-2)])
def test_half_types(ranks, dtype, tolerance):
    starts = randoms(50, SHAPES, dtype)
    expected = jobs.placed(
        [reference.CompressedAdamW(x, "binary", **ADAM).under_compress() for x in starts]
    )
    wanted = follow(expected, range(4), 2, SHAPES, lambda *key: randoms(key[:2], SHAPES, dtype))
    assert_replicas(ranks(2).run(half_precision, dtype), wanted, tolerance)


def test_a_missing_gradient_is_zero_unless_it_is_missing_everywhere(ranks):
    expected = references(reference.CompressedAdamW, **ADAM)
    results = ranks(2).run(train, AdamW, ADAM, 12, patchy_grads)
    assert_replicas(results, follow(expected, range(12), 2, SHAPES, patchy_grads))


def one_bad_gradient(bad):
    def everything():
        states = one.optimizer.state_dict(), one.exchange.state_dict()
        # It counts each step's passes.
        del states[1]["paddle_ext_memory"]
        return [value(param) for param in one.params], *map(snapshot, states)

    with job(AdamW, ADAM) as one:
        one.run(range(2))
        before, grads = everything(), jobs.grads(99, dist.get_rank(), SHAPES)
        if dist.get_rank() == 1 and bad == "scaler":
            one.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
        elif dist.get_rank() == 1:
            grads[1][16, 30] = bad
        one.run([0], lambda *_: grads)
        np.testing.assert_equal(everything(), before)
        assert one.optimizer._get_auxiliary_var("found_inf") is True
        values = one.run(range(2, 4))
        assert (one.exchange.stats.steps, one.exchange.stats.skipped_steps) == (4, 1)
        return values


@pytest.mark.parametrize("bad", [np.nan, 2e19, "scaler"])
def test_one_ranks_bad_gradient_skips_the_step_on_all(ranks, bad):
    expected = follow(references(reference.CompressedAdamW, **ADAM), range(4), 3, SHAPES)
    assert_replicas(ranks(3).run(one_bad_gradient, bad), expected)


def many_skips():
    with job(AdamW) as one, pytest.warns(RuntimeWarning, match="last 20 steps were all skipped"):
        one.run(range(20), lambda *_: [np.full(3, np.nan if dist.get_rank() else 1), *[None] * 6])


def test_a_long_run_of_skips_warns_on_every_rank(ranks):
    ranks(2).run(many_skips)


def times_and_norm():
    with job(AdamW) as one:
        one.run([0])
        one.run([1])
        return one.exchange.stats


def test_stats_give_the_true_norm_and_the_time_spent_waiting(ranks):
    stats, _ = ranks(2).run(times_and_norm)
    mean = np.mean([np.concatenate(jobs.grads(1, rank, SHAPES), None) for rank in range(2)], 0)
    assert stats.gradient_norm == pytest.approx(np.linalg.norm(mean), rel=0.15)
    assert stats.wait_seconds > 0
    assert stats.codec_seconds > 0


def last_rank_differs(arguments):
    arguments = arguments if dist.get_rank() == 2 else {}
    with pytest.raises(ValueError, match="disagree") as caught, job(**{"make": AdamW} | arguments):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 2}, "the codec: rank 0 has binary, but rank 2 has ternary"),
        ({"seed": 7}, "seed: rank 0 has 0, but rank 2 has 7"),
        ({"dtype": "float64"}, "dtype of parameter 0"),
        ({"make": Adam}, "class of optimizer 0: rank 0 has AdamW, but rank 2 has Adam"),
        ({"options": {"beta1": 0.5}}, "beta1 of optimizer 0"),
        ({"options": {"grad_clip": ClipGradByGlobalNorm(1.0)}}, "grad_clip of optimizer 0"),
    ],
)
def test_a_disagreement_is_named_on_every_rank(ranks, arguments, message):
    assert all(message in text for text in ranks(3).run(last_rank_differs, arguments))


def parts_in_mid_run(what):
    with job(AdamW) as one:
        one.run([0])
        states = [snapshot(owner.state_dict()) for owner in (one.optimizer, one.exchange)]
        before = one.run([1])
        if dist.get_rank() and what == "learning rate":
            one.optimizer.set_lr(0.25)
        elif dist.get_rank():
            is_exchange = what == "number of steps"
            (one.optimizer, one.exchange)[is_exchange].set_state_dict(states[is_exchange])
        with pytest.raises(ValueError, match=f"disagree on the {what}"):
            one.run([2])
        np.testing.assert_equal(one.run([]), before)


@pytest.mark.parametrize("what", ["learning rate", "checksum of the state", "number of steps"])
def test_ranks_that_part_in_mid_run_are_refused(ranks, what):
    ranks(2).run(parts_in_mid_run, what)


def save(folder):
    with job(AdamW, ADAM) as one:
        one.run(range(3))
        for name in ("model", "optimizer", "exchange"):
            paddle.save(getattr(one, name).state_dict(), f"{folder}/{name}{dist.get_rank()}")
        paddle.save(one.exchange.consolidated_state_dict(), f"{folder}/whole{dist.get_rank()}")
        return one.run(range(3, 6))


def resume(folder, exchange_file):
    with job(AdamW, ADAM) as one, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one.model.set_state_dict(paddle.load(f"{folder}/model0"))
        one.optimizer.set_state_dict(paddle.load(f"{folder}/optimizer0"))
        state = paddle.load(f"{folder}/{exchange_file.format(dist.get_rank())}")
        for key in state if "{}" in exchange_file else ():
            with pytest.raises(ValueError, match=key):
                one.exchange.set_state_dict({k: v for k, v in state.items() if k != key})
        assert len(one.exchange.state_dict()) == 1
        one.exchange.set_state_dict(state)
        return one.run(range(3, 6)), any("start from zero" in str(w.message) for w in caught)


def test_a_job_resumes_exactly_with_its_residuals_and_at_any_size_without(ranks, tmp_path):
    expected = ranks(3).run(save, tmp_path)[0]
    results = ranks(3).run(resume, tmp_path, "exchange{}")
    assert_replicas([values for values, _ in results], expected, 0)
    assert not any(warned for _, warned in results)
    follow(wanted := references(reference.CompressedAdamW, **ADAM), range(3), 3, SHAPES)
    for one in wanted:
        one.up, one.down = {}, 0 * one.down
    results = ranks(2).run(resume, tmp_path, "exchange0")
    assert_replicas([values for values, _ in results], follow(wanted, range(3, 6), 2, SHAPES))
    assert all(warned for _, warned in results)


@pytest.mark.parametrize(("saved_size", "size"), [(3, 2), (2, 3)])
def test_consolidated_residuals_load_at_any_size_and_nothing_is_lost(
    ranks, tmp_path, saved_size, size
):
    ranks(saved_size).run(save, tmp_path)
    follow(wanted := references(reference.CompressedAdamW, **ADAM), range(3), saved_size, SHAPES)
    for one in wanted:
        owed = np.mean(list(one.up.values()), axis=0) + one.down
        one.up, one.down = dict.fromkeys(range(size), owed), 0 * owed
    results = ranks(size).run(resume, tmp_path, "whole0")
    assert_replicas([values for values, _ in results], follow(wanted, range(3, 6), size, SHAPES))
    assert not any(warned for _, warned in results)


def resume_from_the_optimizer_alone(folder):
    """Compressed, and dense on this rank's own gradient, from the same checkpoint."""
    resumed = []
    for is_dense in (False, True):
        with job(AdamW, ADAM) as one:
            if is_dense:
                one.exchange.close()
            one.model.set_state_dict(paddle.load(f"{folder}/model0"))
            one.optimizer.set_state_dict(paddle.load(f"{folder}/optimizer0"))
            start = one.run([])[4]
            resumed.append(
                one.run(range(3, 30), lambda step, *_: jobs.grads(step, 0, SHAPES))[4] - start
            )
    return resumed


def test_the_optimizers_checkpoint_means_the_same_to_a_dense_job(ranks, tmp_path):
    ranks(2).run(save, tmp_path)
    compressed, dense = ranks(2).run(resume_from_the_optimizer_alone, tmp_path)[0]
    assert compressed @ dense / (dense @ dense) == pytest.approx(1, abs=0.15)


def fit_a_line():
    with in_mode("dynamic"):
        model = paddle.nn.Linear(20, 1)
        optimizer = paddle.optimizer.LBFGS(0.5, max_iter=10, parameters=model.parameters())
        x = paddle.to_tensor(randoms(dist.get_rank(), [(200, 20)])[0], "float32")

        def closure():
            optimizer.clear_grad()
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            return loss

        with compress(model, optimizer):
            for _ in range(3):
                optimizer.step(closure)
        return [value(model.weight)]


def test_an_optimizer_with_a_closure(ranks):
    assert_replicas(ranks(2).run(fit_a_line), [np.ones((20, 1))], 1e-2)


class LaterAdam(paddle.optimizer.Adam):
    """With the `step` of Paddle's development branch."""

    def step(self, closure=None):
        loss = closure and closure()
        super().step()
        return loss

    step.__module__ = "paddle.optimizer.adam"


def step_with_an_optional_closure(takes_it):
    with in_mode("dynamic"):
        paddle.seed(0)
        model = paddle.nn.Linear(64, 64)
        clip = paddle.nn.ClipGradByGlobalNorm(0.1)
        optimizer = LaterAdam(0.01, parameters=model.parameters(), grad_clip=clip)
        x = paddle.to_tensor(randoms(dist.get_rank(), [(20, 64)])[0], "float32")

        def closure():
            (loss := (model(x) - x).square().mean()).backward()
            return loss

        with compress(model, optimizer):
            for _ in range(4):
                loss = optimizer.step(closure) if takes_it else (closure(), optimizer.step(None))[0]
                optimizer.clear_grad()
        return value(model.weight).tobytes(), loss.item()


def test_an_optional_closure_changes_nothing_in_the_step(ranks):
    assert ranks(2).run(step_with_an_optional_closure, True) == ranks(2).run(
        step_with_an_optional_closure, False
    )


def sparse_or_dense(sparse, through_minimize):
    with in_mode("dynamic"):
        model = paddle.nn.Embedding(40, 12, sparse=sparse)
        assign(model.weight, stored(randoms(50, [(40, 12)])[0], "float32"))
        optimizer = Adam(0.1, parameters=model.parameters(), grad_clip=ClipGradByGlobalNorm(1.0))
        with compress(model, optimizer):
            for step in range(4):
                ids = np.random.default_rng((step, dist.get_rank())).permutation(30)[:5]
                loss = model(paddle.to_tensor(ids)).square().sum()
                loss.backward()
                optimizer.minimize(loss) if through_minimize else optimizer.step()
                optimizer.clear_grad()
        return [value(model.weight)]


def test_a_sparse_embedding_trains_like_a_dense_one_and_unused_rows_stay(ranks):
    ways = [(True, True), (True, False), (False, False)]
    results = [values for way in ways for values in ranks(2).run(sparse_or_dense, *way)]
    assert_replicas(results, results[-1], 0)
    moved = (results[0][0] != randoms(50, [(40, 12)])[0]).any(axis=1)
    assert moved[:30].sum() > 15
    assert not moved[30:].any()
