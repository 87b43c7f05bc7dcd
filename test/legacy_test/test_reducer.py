"""The reducer's states, with a real exchange in one process."""

import numpy as np
import paddle
import pytest

from paddle_ext._paddle import reads
from paddle_ext._paddle.patches import Patches
from paddle_ext.distributed._core.fallback import FIRST_STEPS
from paddle_ext.distributed._core.layout import UP
from paddle_ext.distributed._hooks.averager import Averager
from paddle_ext.distributed._hooks.parameters import Parameters
from paddle_ext.distributed._hooks.reducer import State
from paddle_ext.distributed._hooks.update import OptimizerStep
from paddle_ext.distributed._options import BUCKET_NUMEL, Options
from reference import randoms

SHAPE = (40, 50)


class Script:
    """It tells the reducer what a hook would, and leaves the exchange to each test."""

    def __init__(self, patches):
        zeros = paddle.nn.initializer.Constant()
        self.param = paddle.create_parameter(SHAPE, "float32", default_initializer=zeros)
        self.optimizer = paddle.optimizer.SGD(1.0, parameters=[self.param])
        options = Options.checked(None, None, BUCKET_NUMEL, 0)
        self.averager = Averager([Parameters(self.optimizer)], None, options, None, False)
        (self.reducer,) = self.averager.reducers
        self.states_in_update, update = [], self.optimizer._create_optimization_pass

        def noting(*arguments, **options):
            self.states_in_update.append(self.reducer.state)
            return update(*arguments, **options)

        noting.__wrapped__ = update
        patches.set(self.optimizer, "_create_optimization_pass", noting)
        reads.patch(patches, "grad")
        step = OptimizerStep(
            self.reducer,
            self.averager.exchange,
            self.average_at_step,
            self.averager.rates,
            lambda: None,
        )
        step.wrap(patches)
        self.passes = 0

    def average_at_step(self, params):
        self.averager.average([self.reducer], params)

    def backward(self, syncs=True):
        """Returns the pass's own gradient."""
        (slope,) = randoms(self.passes, [SHAPE], "float32")
        self.passes += 1
        self.reducer.begin_pass(syncs)
        self.reducer.note_gradient(id(self.param))
        (self.param * paddle.to_tensor(slope, "float32")).sum().backward()
        if syncs is not None:
            self.reducer.note_pass(syncs)
        self.reducer.end_pass()
        return slope

    def average(self, **options):
        self.averager.average([self.reducer], is_early=True, **options)
        self.reducer.listen()

    def step(self):
        self.optimizer.step()
        self.reducer.stop_listening()
        self.optimizer.clear_grad()

    def residual(self):
        return self.averager.exchange.residuals.of(0)[UP].numpy()

    @property
    def exchanges(self):
        return self.averager.exchange.counters.stats().steps


@pytest.fixture
def script(dynamic):
    """It is past the first steps, which fall back to 4 bits."""
    one = Script(patches := Patches())
    for _ in range(FIRST_STEPS):
        one.backward(), one.average(), one.step()
    one.param.set_value(np.zeros(SHAPE, "float32"))
    yield one
    one.reducer.stop_listening()
    patches.remove()


def test_a_step_goes_through_the_states_in_order(script):
    seen = [script.reducer.state]
    for action in (script.backward, script.average, script.step):
        action()
        seen.append(script.reducer.state)
    assert seen == [State.LOCAL, State.NEEDS_SYNC, State.AVERAGED, State.LOCAL]
    assert script.states_in_update[-1] is State.UPDATING


def test_a_step_under_no_sync_stays_local_and_exact(script):
    grad = script.backward(syncs=False)
    assert script.reducer.steps_alone
    script.step()
    assert (script.states_in_update[-1], script.exchanges) == (State.LOCAL, FIRST_STEPS)
    np.testing.assert_array_equal(script.param.numpy(), -grad)


@pytest.mark.parametrize("is_asked", [False, True])
def test_what_nothing_has_averaged_is_averaged_at_the_step(script, is_asked):
    grad = script.backward(syncs=None)
    if is_asked:
        script.reducer.ask_by_step()
    assert script.reducer.state is (State.NEEDS_SYNC if is_asked else State.LOCAL)
    script.step()
    assert script.exchanges == FIRST_STEPS + 1
    np.testing.assert_allclose(script.residual() - script.param.numpy(), grad, atol=1e-5)


def test_asking_by_the_step_keeps_a_mean(script):
    script.backward(), script.average()
    script.reducer.ask_by_step()
    assert script.reducer.state is State.AVERAGED


@pytest.mark.parametrize("is_provisional", [False, True])
def test_a_second_pass_reopens_the_mean_and_loses_nothing(script, is_provisional):
    first = script.backward()
    script.average(is_provisional=is_provisional)
    assert script.residual().any() != is_provisional
    second = script.backward()
    assert (script.reducer.state, script.reducer.mean) == (State.NEEDS_SYNC, None)
    script.average(), script.step()
    np.testing.assert_allclose(script.residual() - script.param.numpy(), first + second, atol=1e-4)


def test_a_provisional_mean_leaves_its_residual_at_the_step(script):
    grad = script.backward()
    script.average(is_provisional=True), script.step()
    np.testing.assert_allclose(script.residual() - script.param.numpy(), grad, atol=1e-4)


def test_a_mean_that_is_cleared_leaves_no_residual(script):
    script.backward(), script.average()
    script.optimizer.clear_grad()
    script.backward(syncs=False)
    assert script.reducer.state is State.LOCAL
    assert not script.residual().any()


def test_a_look_sees_the_true_norm_and_changes_no_update(script):
    grad = script.backward()
    script.average()
    assert script.param.grad.norm().item() == pytest.approx(np.linalg.norm(grad), rel=0.2)
    script.step()
    np.testing.assert_allclose(script.residual() - script.param.numpy(), grad, atol=1e-4)


def test_an_edit_makes_the_next_exchange_fall_back_for_that_tensor(script):
    script.backward(), script.average()
    script.param.grad.detach().clip_(-0.5, 0.5)
    script.step(), script.backward(), script.average()
    assert script.reducer.policy.fallback.four_bit == {0}


def test_a_scalers_verdict_skips_the_update_and_drops_the_residual(script):
    script.backward(), script.average()
    script.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
    script.step()
    assert (script.reducer.state, script.reducer.skipped) == (State.LOCAL, True)
    assert not script.param.numpy().any() and not script.residual().any()


def test_a_load_sends_a_waiting_mean_through_a_new_first_exchange(script):
    script.backward(), script.average()
    script.optimizer.set_state_dict(script.optimizer.state_dict())
    assert script.reducer.state is State.NEEDS_SYNC
    script.step()
    assert script.averager.exchange.counters.stats().careful_steps == {"start": FIRST_STEPS + 1}


def test_an_error_in_the_update_ends_the_step(script):
    script.backward(), script.average()
    script.states_in_update = None
    with pytest.raises(AttributeError, match="append"):
        script.step()
    assert (script.reducer.state, script.reducer.mean) == (State.LOCAL, None)
