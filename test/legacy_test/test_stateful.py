"""Any mix of the things that a job does to an optimizer, against the NumPy references."""

import copy
import io
import itertools

import numpy as np
import paddle
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from flows import OPTIMIZERS, assign, value
from reference import assert_close, randoms, rounded, stored

SHAPES = [(5, 7), (5, 7), (3,)]
which, seeds = st.integers(0, len(SHAPES) - 1), st.integers(0, 99)
names = (f"renamed{letter}" for letter in itertools.count())


class Model(paddle.nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.own = paddle.nn.ParameterList([self.create_parameter(s, dtype=dtype) for s in SHAPES])


def through_a_file(state):
    paddle.save(state, file := io.BytesIO())
    file.seek(0)
    return paddle.load(file)


class Job(RuleBasedStateMachine):
    """A reference's `x` is its master weight, and `weights` are what the model should hold."""

    def __init__(self, make, make_reference):
        super().__init__()
        self.make, self.dtype, self.saved, self.earlier = make, "bfloat16", None, []
        self.weights = randoms(50, SHAPES, self.dtype)
        self.expected = [make_reference(x) for x in self.weights]
        self.build()
        self.set_weights(self.weights)

    def build(self):
        self.model, self.schedule = (
            Model(self.dtype),
            paddle.optimizer.lr.ExponentialDecay(0.1, 0.9),
        )
        self.optimizer = self.make(self.schedule, parameters=self.params, multi_precision=True)
        self.rate = 0.1

    @property
    def params(self):
        return self.model.parameters()

    def set_weights(self, arrays):
        self.weights = [rounded(x, self.dtype) for x in arrays]
        for param, x in zip(self.params, self.weights, strict=True):
            assign(param, stored(x, self.dtype))

    def masters(self):
        """The reference's rule for a stale master. Without one, the weight is all there is."""
        pairs = zip(self.expected, self.weights, strict=True)
        if self.dtype == "float32":
            return self.weights
        return [np.where(rounded(one.x, self.dtype) == x, one.x, x) for one, x in pairs]

    @rule(seed=seeds, skip=st.sampled_from([False, False, False, True]))
    def step(self, seed, skip):
        grads = randoms(seed, SHAPES)
        for param, grad in zip(self.params, grads, strict=True):
            param.main_grad = paddle.to_tensor(grad, "float32")
        self.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([skip]))
        self.optimizer.step()
        for i, (one, start) in enumerate(zip(self.expected, self.masters(), strict=True)):
            if skip or self.params[i].stop_gradient:
                continue
            one.x = start
            one.step(grads[i], self.rate)
            exact = value(self.optimizer._master_weights.get(self.params[i].name, self.params[i]))
            assert_close([exact], [one.x], 1e-4)
            # From here on both round the same number, so no toss-up can part them.
            one.x, self.weights[i] = exact, rounded(exact, self.dtype)
        self.schedule.step()
        self.rate *= 0.9

    @rule()
    def save(self):
        states = map(through_a_file, (self.model.state_dict(), self.optimizer.state_dict()))
        expected = copy.deepcopy(self.expected)
        for one, master in zip(expected, self.masters(), strict=True):
            one.x = master
        self.saved = *states, expected, list(self.weights), self.rate, self.dtype

    @precondition(lambda self: self.saved)
    @rule(build_again=st.booleans(), weights_first=st.booleans())
    def load(self, build_again, weights_first):
        weights, state, expected, values, rate, dtype = self.saved
        if dtype != self.dtype:
            self.cast()
        if build_again:
            self.build()
        loads = [(self.optimizer, state), (self.model, weights)]
        for target, content in reversed(loads) if weights_first else loads:
            target.set_state_dict(content)
        self.expected, self.weights, self.rate = copy.deepcopy(expected), list(values), rate

    @precondition(lambda self: self.saved)
    @rule(key=seeds)
    def load_a_broken_checkpoint(self, key):
        state = dict(self.saved[1])
        state[list(state)[key % len(state)]] = np.zeros((2, 9), "float32")
        with pytest.raises(ValueError, match="checkpoint"):
            self.optimizer.set_state_dict(state)

    @rule(seed=seeds)
    def load_other_weights(self, seed):
        self.set_weights(
            [
                np.where(x > 0, x, y)
                for x, y in zip(randoms(seed, SHAPES), self.weights, strict=True)
            ]
        )

    @rule()
    def cast(self):
        self.dtype = "float32" if self.dtype == "bfloat16" else "bfloat16"
        self.model.to(dtype=self.dtype)
        self.weights = list(map(value, self.params))
        # Whether a master outlasts a spell in float32 is left open, so the test ends it.
        self.optimizer.state_dict()
        for one, x in zip(self.expected, self.weights, strict=True):
            one.x = x

    @rule()
    def copy(self):
        self.earlier = list(zip(self.params, map(value, self.params), strict=True))
        self.model, self.optimizer, self.schedule = copy.deepcopy(
            (self.model, self.optimizer, self.schedule)
        )

    @rule(i=which)
    def rename(self, i):
        self.params[i].name = next(names)

    @rule(i=which)
    def freeze_or_thaw(self, i):
        self.params[i].stop_gradient = not self.params[i].stop_gradient

    @invariant()
    def the_weights_are_the_references(self):
        assert_close(map(value, self.params), self.weights, 0)
        assert_close([value(param) for param, _ in self.earlier], [x for _, x in self.earlier], 0)


@pytest.mark.parametrize(
    "name", ["asgd", "adam", "adamw", "binary", "binary_adamw", "sharded_adamw"]
)
def test_any_mix_of_actions_follows_the_reference(dynamic, name):
    chosen = settings(
        max_examples=30, stateful_step_count=30, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(lambda: Job(*OPTIMIZERS[name]), settings=chosen)
