"""The fusing pass: the same results from fewer ops, and a report of what it leaves."""

import collections
import warnings

import numpy as np
import paddle
import pytest
from paddle.optimizer import Adam, AdamW

from flows import Replay, Training, batch, in_mode, mlp, value
from old_adam import AdamWithScaleOps
from paddle_ext.passes import fuse_optimizer_ops
from reference import assert_close, randoms

FUSED = "custom_op.paddle_ext_adam_"


def main_program():
    return paddle.static.default_main_program()


def counts():
    ops = main_program().global_block().ops
    return collections.Counter(
        op.name() if isinstance(op, paddle.pir.Operation) else op.type for op in ops
    )


def both_ways(make_training, mode="pir"):
    """Checks that the pass, applied in mid-run, changes no variable. Returns the ops and report."""
    results = []
    for fused in (False, True):
        with in_mode(mode), warnings.catch_warnings(record=True) as caught:
            training = make_training()
            training.run(range(2))
            warnings.simplefilter("always")
            if fused:
                assert fuse_optimizer_ops(main_program()) is main_program()
            report = " ".join(str(w.message) for w in caught if "fuse_" in str(w.message))
            training.run(range(2, 6))
            kept = [
                x
                for x in main_program().list_vars()
                if x.persistable and x.name not in ("feed", "fetch")
            ]
            results.append({x.name: value(x) for x in kept})
            ops = counts()
    assert results[0].keys() == results[1].keys()
    assert_close(map(results[1].get, results[0]), results[0].values())
    return ops, report


def slow_bias():
    slow = paddle.ParamAttr(learning_rate=0.5)
    return paddle.nn.Sequential(*(paddle.nn.Linear(6, n, bias_attr=slow) for n in (6, 6, 3)))


@pytest.mark.parametrize(
    ("make", "model", "fused"),
    [
        (lambda: Adam(0.01), mlp, 1),
        (lambda: Adam(0.01, weight_decay=0.1, amsgrad=True), mlp, 1),
        (lambda: Adam(0.01, weight_decay=paddle.regularizer.L1Decay(0.1)), mlp, 1),
        (lambda: AdamW(0.01, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)), mlp, 1),
        (lambda: AdamW(0.01, weight_decay=0.5, apply_decay_param_fun=lambda n: ".w_" in n), mlp, 2),
        (lambda: AdamW(paddle.optimizer.lr.StepDecay(0.01, 1), beta1=0.5), slow_bias, 2),
    ],
)
def test_like_updates_become_one_op(make, model, fused):
    ops, report = both_ways(lambda: Training(lambda _: make(), model))
    assert (ops[FUSED], ops["pd_op.adam_"], ops["pd_op.adamw_"], report) == (fused, 0, 0, "")


def test_the_helper_ops_go_too_and_a_second_pass_changes_nothing():
    with in_mode("pir"):
        Training(lambda _: Adam(0.01, weight_decay=0.1), slow_bias)
        before, main = counts(), main_program()
        paddle.disable_static()
        fuse_optimizer_ops(fuse_optimizer_ops(main))
        assert paddle.in_dynamic_mode()
        paddle.enable_static()
        gone = {"pd_op.adam_": 6, "pd_op.add_n": 6, "pd_op.scale": 9, "pd_op.full": 27}
        assert before - counts() == gone


def test_a_scheduler_and_skipped_steps_still_reach_the_fused_op():
    def feed_found_inf(optimizer):
        optimizer._set_auxiliary_var("found_inf", paddle.static.data("inf", [1], "bool"))

    results = []
    for rewrite in (lambda _: None, fuse_optimizer_ops):
        with in_mode("pir"):
            scheduler = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
            replay = Replay(
                lambda p, s=scheduler: AdamW(s, parameters=p),
                randoms(50),
                "float64",
                feeds=feed_found_inf,
            )
            rewrite(main_program())
            for step in range(5):
                replay.step(randoms(step), inf=np.array([step == 2]))
                scheduler.step()
            results.append(replay.values())
    assert_close(*results, 1e-8)


@pytest.mark.parametrize("fused_first", [False, True])
def test_checkpoints_go_both_ways(fused_first, tmp_path):
    results = []
    for first in (True, False):
        with in_mode("pir"):
            training = Training(lambda _: Adam(0.01))
            if first == fused_first:
                fuse_optimizer_ops(main_program())
            if first:
                training.run(range(4))
            (paddle.static.save if first else paddle.static.load)(
                main_program(), str(tmp_path / "model")
            )
            results.append(training.run(range(4, 8)))
    assert_close(*results)


def interrupted(between):
    """Stock Adam, with other ops after the second of its four updates."""

    class Interrupted(Adam):
        def _append_optimize_op(self, block, pair):
            super()._append_optimize_op(block, pair)
            self.seen = [*getattr(self, "seen", []), pair]
            if len(self.seen) == 2:
                between(self, *self.seen[0])

    return Training(lambda _: Interrupted(0.01))


def keep(x):
    paddle.assign(x, paddle.create_parameter(x.shape, "float32", attr=paddle.ParamAttr("kept")))


@pytest.mark.parametrize(
    ("between", "fused"),
    [
        (lambda _, param, grad: keep(grad * 2), 1),
        (lambda _, param, grad: keep(param * 2), 2),
        (lambda _, param, grad: paddle.assign(grad * 0, grad), 2),
        (lambda adam, *_: paddle.assign(paddle.full([], 0.2), adam._global_learning_rate()), 2),
        (
            lambda adam, *pair: Adam._append_optimize_op(adam, main_program().global_block(), pair),
            2,
        ),
    ],
    ids=[
        "reads a gradient",
        "reads a weight",
        "writes a gradient",
        "writes the rate",
        "updates again",
    ],
)
def test_no_update_moves_past_an_op_that_depends_on_it(between, fused):
    ops, report = both_ways(lambda: interrupted(between))
    assert ops[FUSED] == fused
    assert ("must run between" in report) == (fused > 1)


def test_a_later_op_sees_the_updated_weight():
    with in_mode("pir"):
        training = Training(lambda _: Adam(0.01))
        doubled = training.params[0] * 2
        fuse_optimizer_ops(main_program())
        feed = dict(zip("xy", batch(0), strict=True))
        assert_close(
            training.executor.run(feed=feed, fetch_list=[doubled]), [2 * training.values()[0]], 0
        )


def test_an_update_under_a_condition_is_left_and_reported():
    class Conditional(Adam):
        def _append_optimize_op(self, block, pair):
            def update():
                Adam._append_optimize_op(self, block, pair)

            paddle.static.nn.cond(pair[1].sum() > -1e9, update) if pair[
                0
            ].name == "linear_0.w_0" else update()

    ops, report = both_ways(lambda: Training(lambda _: Conditional(0.01)))
    assert (ops[FUSED], ops["pd_op.if"]) == (1, 1)
    assert "linear_0.w_0: it is inside a control-flow op" in report


def test_computed_betas_are_left_and_reported():
    ops, report = both_ways(lambda: Training(lambda _: Adam(0.01, paddle.full([1], 0.3) * 3)))
    assert (ops[FUSED], ops["pd_op.adam_"]) == (0, 4)
    assert "and 3 more: its betas or epsilon are computed" in report


@pytest.mark.parametrize("style", ["use_global_beta_pow", "spare outputs"])
def test_legacy_scale_ops_are_folded_away(style):
    ops, report = both_ways(
        lambda: Training(lambda _: AdamWithScaleOps(0.01, style=style)), "legacy"
    )
    assert (ops["scale"], ops["adam"], report) == (0, 4, "")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"factor": 0.5}, "something else than multiply by the betas"),
        ({"style": "twice"}, "advances its beta powers"),
        ({"style": "shared"}, "shared with other ops"),
    ],
)
def test_legacy_scale_ops_that_do_more_are_left_and_reported(options, reason):
    ops, report = both_ways(lambda: Training(lambda _: AdamWithScaleOps(0.01, **options)), "legacy")
    assert ops["scale"] == 8
    assert reason in report


def test_only_a_program_is_taken():
    with pytest.raises(TypeError, match=r"program must be.*NoneType"):
        fuse_optimizer_ops(None)
