"""An unchanged script trains as it does densely."""

import contextlib
import functools
import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

import paddle_ext
from benchmarks.scripts import habits
from benchmarks.scripts.job import CLASS, COMPRESS, DENSE, RUN, job, run
from flows import snapshot
from paddle_ext.distributed._api import handle_of
from paddle_ext.distributed._hooks.hook import open_hooks

EXACT = habits.drops_batches, habits.prunes
WORST = habits.meets_a_spike, habits.diverges_and_reloads
# These edit all six gradients. The others only measure or scale them.
EDITING = habits.clips_by_value, habits.adds_a_penalty, habits.combines_two_passes
OVERLAP = {"bucket_numel": 9000}
SEEDS = 16
LONG = pytest.mark.long
# Other tests cover what these do.
AGAIN = habits.adds_a_penalty, habits.drops_batches, habits.trains_a_gan


def assert_like_dense(pool, script, way, options=()):
    def pair(seed):
        (dense, *_), results = (pool.run(run, script, one, seed, options) for one in (DENSE, way))
        assert_replicas([one.weights for one in results], results[0].weights, 0)
        return results[0], dense

    found, dense = pair(0)
    figures = found.figure, dense.figure
    tolerance = 0 if getattr(script, "func", script) in EXACT else 0.02
    # One seed's gap is partly chance, and differs between CPUs. The mean of many then decides.
    if tolerance and figures[0] != pytest.approx(figures[1], rel=tolerance):
        others = [[one.figure for one in pair(seed)] for seed in range(1, SEEDS)]
        figures = np.mean([figures, *others], axis=0)
    assert figures[0] == pytest.approx(figures[1], rel=tolerance)
    return found.stats


@pytest.mark.parametrize(
    "script",
    [pytest.param(one, marks=[LONG] * (one in AGAIN)) for one in habits.ALL[1:]],
    ids=lambda script: script.__name__,
)
def test_under_compress(ranks, script):
    stats = assert_like_dense(ranks(2), script, COMPRESS, OVERLAP)
    assert stats.edited_tensors == 6 * (script in EDITING)
    reasons = {
        **dict.fromkeys([*WORST, habits.drops_batches], "spike"),
        habits.fits_least_squares: "unstable",
        habits.repairs_nans: "not finite",
    }
    if reason := reasons.get(script):
        assert stats.careful_steps[reason] > 0
    elif script not in EDITING:
        assert sum(stats.careful_steps.values()) <= 10


@pytest.mark.parametrize(
    ("script", "way", "size"),
    [
        *((one, RUN, 2) for one in (habits.averages_weights, habits.keeps_its_own_head)),
        (habits.trains_a_gan, RUN, 2),
        (habits.drops_batches, RUN, 3),
        (functools.partial(habits.prunes, at=9), COMPRESS, 3),
        (functools.partial(habits.prunes, name="AdamW"), COMPRESS, 2),
        (functools.partial(habits.prunes, at=9), CLASS, 2),
        (functools.partial(habits.prunes, name="AdamW"), CLASS, 3),
        (habits.meets_a_spike, CLASS, 2),
    ],
    ids=lambda x: getattr(getattr(x, "func", x), "__name__", x),
)
def test_in_other_ways(ranks, script, way, size):
    assert_like_dense(ranks(size), script, way)


def drawn(seed):
    """A script's habits, and what it does in each step: mostly the same, with some surprises."""
    random = np.random.default_rng(seed)

    def step():
        passes = random.choice(["sync", "no_sync", "look", "clear"], random.integers(3))
        after = random.choice(["", "", "look", "scale", "clip", "penalty", "spike", "skip"])
        return [*passes.tolist(), "sync"], after

    passes, after = step()
    usual = passes, after.replace("skip", "").replace("spike", "")
    steps = [step() if random.random() < 0.25 else usual for _ in range(20)]
    return steps, {event: int(random.integers(3, 30)) for event in ("reload", "freeze", "alone")}


class Slopes(paddle.nn.Layer):
    """Its gradients don't depend on its weights, so two jobs' can be compared step by step."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (self.create_parameter(shape) for shape in ([40, 50], [700]))

    def forward(self, random):
        loss = 0
        for param in (self.a, self.b):
            slope = np.sin(np.arange(param.size)) + random.standard_normal(int(param.size))
            # Every seventh element never gets a gradient.
            slope[::7] = 0
            loss += (param.flatten() * paddle.to_tensor(slope, "float32")).sum()
        return loss


def act(own, seed):
    steps, events = drawn(seed)
    model = own.wrap(network := Slopes(), find_unused_parameters=True)
    optimizer = own.optimizer(model, *(("Momentum", 0.01), ("SGD", 0.1))[seed % 2])
    start, looks = [param.numpy() for param in model.parameters()], []

    def grads():
        return [param.grad for param in model.parameters() if not param.stop_gradient]

    def look():
        looks.append(np.linalg.norm(np.concatenate([grad.numpy() for grad in grads()], None)))

    for step, (passes, after) in enumerate(steps):
        if step == 2:
            saved = snapshot(optimizer.state_dict())
        if step == events["reload"]:
            optimizer.set_state_dict(dict(saved))
        network.b.stop_gradient = 0 <= step - events["freeze"] < 3
        for i, kind in enumerate(["no_sync"] if step == events["alone"] else passes):
            with model.no_sync() if kind == "no_sync" else contextlib.nullcontext():
                loss = model(own.random(step, i))
                (loss * (1e5 if (after, dist.get_rank()) == ("spike", 0) else 1)).backward()
            {"look": look, "clear": optimizer.clear_grad}.get(kind, lambda: None)()
        if after == "look" and step != events["alone"]:
            look()
        if after == "spike":
            paddle.nn.utils.clip_grad_norm_(model.parameters(), 50.0)
        with paddle.no_grad():
            for grad in grads() if after in ("scale", "clip", "penalty") else ():
                edits = {"scale": grad * 0.3, "clip": grad.clip(-1.5, 1.5), "penalty": grad + 0.5}
                paddle.assign(edits[after], grad)
        if after != "skip":
            optimizer.step()
        optimizer.clear_grad()
    moved = [param.numpy() - x for param, x in zip(model.parameters(), start, strict=True)]
    return looks, np.concatenate(moved, None)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=LONG) for n in range(8, 16))])
def test_a_drawn_script(ranks, seed):
    pool, script = ranks(2 + (seed % 4 == 3)), functools.partial(act, seed=seed)
    dense, found = (
        [one.figure for one in pool.run(run, script, way, 0, {"bucket_numel": 1000})]
        for way in (DENSE, RUN if seed % 8 == 2 else COMPRESS)
    )
    for (wanted_looks, wanted), (looks, moved) in zip(dense, found, strict=True):
        assert looks == found[0][0]
        np.testing.assert_allclose(looks, wanted_looks, 0.3)
        assert moved @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.12)
        assert np.linalg.norm(moved - wanted) < 0.35 * np.linalg.norm(wanted)
        assert not moved[wanted == 0].any()
        assert np.array_equal(moved, found[0][1]) == np.array_equal(wanted, dense[0][1])


def train(own, model, optimizer, steps, passes=1, look=lambda step, part: None):
    for step in steps:
        for part in range(passes):
            own.loss(model, step, part).backward()
            look(step, part)
        optimizer.step()
        optimizer.clear_grad()
    return [param.numpy() for param in model.parameters()]


def looks_on_one_rank(way):
    with job(way) as own:
        (model, optimizer), norms = own.start(), []

        def look(step, part):
            if (step, part, dist.get_rank()) == (10, 0, 0):
                norms.append(float(model.parameters()[2].grad.norm()))
                norms.append(model.parameters()[2].grad.numpy())

        weights = train(own, model, optimizer, range(11), 2, look)
        return weights, norms


def looks_on_all_ranks():
    with job(COMPRESS) as own:
        model, optimizer = own.start()
        train(own, model, optimizer, range(10), 2)
        own.loss(model, 10, 0).backward()
        return model.parameters()[2].grad.numpy()


def test_a_look_on_one_rank_between_two_passes_sees_the_mean(ranks):
    (_, (wanted, _)), _ = ranks(2).run(looks_on_one_rank, DENSE)
    (first, (norm, grad)), (second, _) = ranks(2).run(looks_on_one_rank, COMPRESS)
    assert_replicas([first, second], first, 0)
    assert norm == pytest.approx(wanted, rel=0.3)
    np.testing.assert_array_equal(grad, ranks(2).run(looks_on_all_ranks)[1])


def looks_late(way, name, after_step):
    """For the first time, and on one rank."""
    with job(way) as own:
        model, optimizer = own.start(name, 0.01)
        train(own, model, optimizer, range(8))
        own.loss(model, 8).backward()
        for _ in range(after_step):
            optimizer.step()
        grads = [p.grad.numpy() for p in model.parameters() if dist.get_rank() == 0] or [0]
        for _ in range(not after_step):
            optimizer.step()
        optimizer.clear_grad()
        return np.linalg.norm(np.concatenate(grads, None)), train(own, model, optimizer, [9])


@pytest.mark.parametrize("after_step", [False, True])
@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_a_first_look_sees_the_true_norm_and_parts_no_replicas(ranks, name, after_step):
    (wanted, _), _ = ranks(2).run(looks_late, DENSE, name, after_step)
    (norm, first), (_, second) = ranks(2).run(looks_late, COMPRESS, name, after_step)
    assert norm == pytest.approx(wanted, rel=0.3)
    assert_replicas([first, second], first, 0)


def edits_and_asks_again():
    with job(RUN) as own:
        optimizer = own.optimizer(model := own.mlp())

        def ask(step, _):
            fused_allreduce_gradients(model.parameters(), None)
            model[0].bias.grad.detach().add_(
                paddle.full([128], float(dist.get_rank() * (step == 3)))
            )
            fused_allreduce_gradients(model.parameters(), None)

        return train(own, model, optimizer, range(5), 1, ask), own.stats().steps


def test_a_second_all_reduce_travels_only_if_the_ranks_have_come_to_differ(ranks):
    results = ranks(2).run(edits_and_asks_again)
    assert_replicas([weights for weights, _ in results], results[0][0], 0)
    assert results[0][1] == 6


def resumes(exchange_first):
    with job(COMPRESS) as own:
        model, optimizer = own.start()
        owners = [model, optimizer, handle_of(open_hooks[-1])]

        def edit(*_):
            model.parameters()[1].grad.detach().clip_(-0.01, 0.01)

        train(own, model, optimizer, range(5), 1, edit)
        saved = [(owner, snapshot(owner.state_dict())) for owner in owners]
        results = [train(own, model, optimizer, range(5, 9), 1, edit)]
        for loaded in (saved[::-1] if exchange_first else saved, saved[:2], saved[:2]):
            train(own, model, optimizer, range(len(results)))
            for owner, state in loaded:
                owner.set_state_dict(dict(state))
            results.append(train(own, model, optimizer, range(5, 9), 1, edit))
        return results


@pytest.mark.parametrize("exchange_first", [False, True])
def test_a_load_leaves_nothing_of_the_abandoned_run(ranks, exchange_first):
    straight, resumed, afresh, again = ranks(2).run(resumes, exchange_first)[0]
    assert_replicas([resumed], straight, 0)
    assert_replicas([again], afresh, 0)


def parts(way, cause):
    with job(way) as own, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, optimizer = own.start()
        train(own, model, optimizer, range(3))
        weight = model.parameters()[2]
        if dist.get_rank() and cause == "script":
            weight.set_value(weight.detach() * 1.001)
        elif dist.get_rank() and cause == "exchange":
            # As a fault in a kernel would, it makes this rank decode the same bytes otherwise.
            exchange = optimizer._exchange if way == CLASS else open_hooks[-1].exchange
            exchange.residuals.of(2)["step"].add_(paddle.ones([1], "int64"))
        try:
            train(own, model, optimizer, range(3, 12))
        except RuntimeError as error:
            return str(error)
        return [str(one.message) for one in caught if "replica" in str(one.message)]


@pytest.mark.parametrize("way", [COMPRESS, CLASS])
def test_replicas_never_part_in_silence(ranks, way):
    assert ranks(2).run(parts, way, None) == [[], []]
    for (warning,) in ranks(2).run(parts, way, "script"):
        assert "The weights on rank 1 differ" in warning
    for error in ranks(2).run(parts, way, "exchange"):
        assert "has given rank 1 another mean gradient" in error


def embeds_lazily(way, is_ours=False, is_wrapped=True):
    """Stock's reducer fails on Gloo, so a dense rank computes both ranks' gradients itself."""
    with job(way) as own:
        network = paddle.nn.Embedding(60, 12, sparse=True)
        model = own.wrap(network) if is_wrapped and way != DENSE else network
        make = (paddle_ext if is_ours else paddle).optimizer.Adam
        optimizer = make(0.1, parameters=model.parameters(), lazy_mode=True)
        if way == COMPRESS:
            own.cleanup.enter_context(paddle_ext.distributed.compress(model, optimizer))
        for step in range(8):
            for ids in np.random.default_rng(step).integers(50, size=(2, 2, 4)):
                ids = ids if way == DENSE else ids[dist.get_rank()]
                model(paddle.to_tensor(ids)).sin().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return [network.weight.numpy()]


@pytest.mark.parametrize("arguments", [(RUN,), (COMPRESS, True), (COMPRESS, False, False)], ids=str)
def test_lazy_adam_moves_only_the_used_rows(ranks, arguments):
    wanted, _ = ranks(2).run(embeds_lazily, DENSE)
    assert_replicas(ranks(2).run(embeds_lazily, *arguments), wanted, 1e-5)


def hooks_a_sparse_embedding():
    with job(COMPRESS) as own:
        model = own.wrap(network := paddle.nn.Embedding(9, 4, sparse=True))
        network.weight.register_hook(print).remove()
        own.optimizer(model)
        model(ids := paddle.to_tensor([1])).sum().backward()
        network.weight.register_hook(print)
        with pytest.raises(NotImplementedError, match=r"has a gradient hook.*sparse=False"):
            model(ids)


def test_a_hook_that_would_not_be_called_is_refused(ranks):
    ranks(2).run(hooks_a_sparse_embedding)


def sends_some_exactly(way, name):
    with job(way, dense=["4", "*.bias"]) as own:
        model, optimizer = own.start(name, 0.01)
        own_grads = {}
        for i, param in enumerate(model.parameters()):
            param.register_hook(lambda grad, i=i: own_grads.update({i: grad.numpy()}))
        train(own, model, optimizer, range(7))
        own.loss(model, 7).backward()
        return own_grads, [param.grad.numpy() for param in model.parameters()]


@pytest.mark.parametrize(("way", "name"), [(COMPRESS, "Momentum"), (RUN, "AdamW")])
def test_the_parameters_that_dense_names_travel_exactly(ranks, way, name):
    (first, means), (second, _) = ranks(2).run(sends_some_exactly, way, name)
    is_exact = [np.array_equal(mean, (first[i] + second[i]) / 2) for i, mean in enumerate(means)]
    assert is_exact == [False, True, False, True, True, True]


def restarts_adam(make, way):
    with job(DENSE) as own:
        optimizer = make(0.01, parameters=(model := own.mlp()).parameters())
        train(own, model, optimizer, range(3))
        for name, by_param in optimizer._accumulators.items() if way == "replace" else ():
            for key, tensor in by_param.items():
                start = {"beta1_pow_acc": 0.9, "beta2_pow_acc": 0.999}.get(name, 0)
                by_param[key] = paddle.full_like(tensor, start)
        if way == "remove":
            optimizer._accumulators.clear()
            optimizer._already_create_accumulator.clear()
        return train(own, model, optimizer, range(3, 6))


@pytest.mark.parametrize("way", ["replace", "remove"])
def test_our_adamw_follows_a_script_that_restarts_it(ranks, way):
    makers = paddle.optimizer.AdamW, paddle_ext.optimizer.AdamW
    (stock, _), (ours, _) = (ranks(2).run(restarts_adam, make, way) for make in makers)
    assert_replicas([ours], stock, 1e-4)
