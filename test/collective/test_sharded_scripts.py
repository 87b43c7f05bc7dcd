"""Sharded scripts that are drawn at random, with saves, edits, casts and failures."""

import copy
import functools
import signal
import warnings
from unittest import mock

import numpy as np
import paddle.distributed as dist
import pytest
from sharded_jobs import SHAPES, Training, flat, in_a_thread, saved, through_a_file, write

from benchmarks.scripts.job import COMPRESS, DENSE
from reference import randoms

STEPS = 24
# A run must be the same with and without these.
HARMLESS = ["save", "save_from_a_thread", "swap_an_average", "cast_and_back", "signal", "restart"]
EDITS = ["clamp", "scale", "prune", "load", "write_on_one_rank"]
# A dense job would not survive these, so there the step is left out.
FAILURES = ["bad_gradient", "failing_clip"]


class Script:
    def __init__(self, way, seed):
        self.way, self.random = way, np.random.default_rng(seed)
        flags = ("split_param",) * (seed % 2) + ("trainer",) * (seed % 3 == 0)
        name, dtype = [("SGD", "float32"), ("AdamW", "float32"), ("AdamW", "bfloat16")][
            seed // 2 % 3
        ]
        self.arguments = way, flags, dtype, name
        self.begin()
        for mask in self.model.masks[1:3]:
            mask.flat[::7] = 0
        self.earlier = copy.deepcopy(self.model.state_dict())

    def begin(self):
        self.training = Training(*self.arguments)
        self.model = self.training.model

    def save(self):
        if dist.get_rank() == 0:
            np.testing.assert_array_equal(saved(self.model), flat(self.model))

    def save_from_a_thread(self):
        in_a_thread(self.save)

    def swap_an_average(self):
        if dist.get_rank() == 0:
            own = copy.deepcopy(self.model.state_dict())
            self.model.set_state_dict(self.earlier)
            np.testing.assert_array_equal(saved(self.model), flat(self.earlier.values()))
            self.model.set_state_dict(own)

    def cast_and_back(self):
        """Under split_param, Paddle refuses a step after that."""
        if "split_param" not in self.training.flags:
            before = flat(self.model)
            np.testing.assert_array_equal(saved(self.model.to(dtype="float64")), before)
            self.model.to(dtype=self.arguments[2])

    def signal(self):
        """It arrives in the next update."""
        inner = self.training.inner
        update = inner._apply_optimize

        @functools.wraps(update)
        def interrupted(*arguments, **options):
            inner._apply_optimize = update
            signal.raise_signal(signal.SIGUSR1)
            return update(*arguments, **options)

        inner._apply_optimize = interrupted

    def restart(self):
        owners = "model", "optimizer", "exchange"
        states = [through_a_file(getattr(self.training, name)) for name in owners]
        masks, digests = self.model.masks, self.model.digests
        self.training.close()
        self.begin()
        self.model.masks, self.model.digests = masks, digests
        for name, state in zip(owners, states, strict=True):
            getattr(self.training, name).set_state_dict(state)

    def clamp(self):
        write(self.model, lambda _, x: x.clip(-0.25, 0.25))
        assert np.abs(saved(self.model)).max() == 0.25

    def scale(self):
        write(self.model, lambda _, x: 0.99 * x)

    def prune(self):
        self.model.masks[3] *= self.random.random(SHAPES[3]) < 0.7
        write(self.model, lambda i, x: x * self.model.masks[3] if i == 3 else x)

    def load(self):
        self.model.set_state_dict(self.earlier)
        self.model.masks[3][:] = 1

    def write_on_one_rank(self):
        if dist.get_rank() == 1:
            write(self.model, lambda i, x: x + 0.125 if i >= 4 else x)

    def bad_gradient(self):
        self.model.masks[0][0] = np.nan if dist.get_rank() else 1
        self.fail()
        self.model.masks[0][0] = 1

    def failing_clip(self):
        if clip := self.training.inner._grad_clip:
            # Fleet's own clip is collective, so a rank can fail only after it.
            original = clip._dygraph_clip

            def fails(pairs):
                pairs = original(pairs)
                if dist.get_rank() == 1:
                    raise ZeroDivisionError
                return pairs

            with mock.patch.object(clip, "_dygraph_clip", fails):
                self.fail()

    def fail(self):
        if self.way == DENSE:
            return
        before = flat(self.model)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "grad_clip raised")
            try:
                self.training.run([STEPS])
            except ZeroDivisionError:
                self.training.optimizer.clear_grad()
        np.testing.assert_array_equal(saved(self.model), before)


def act(way, seed, kinds):
    """Returns the weights after each step, and the masks."""
    random, script, after_steps = np.random.default_rng(seed), Script(way, seed), []
    # What each handler has read, by its step.
    handled = {}
    before = signal.signal(
        signal.SIGUSR1, lambda *_: handled.update({len(after_steps): saved(script.model)})
    )
    try:
        for step in range(STEPS):
            after_steps.append(flat(script.training.run([step]).model))
            events = [random.choice(FAILURES)] * (random.random() < 0.1)
            events += [random.choice(EDITS)] * (random.random() < 0.25 and step < STEPS - 8)
            events += list(random.choice(HARMLESS, random.integers(3), replace=False))
            # A new job starts from the first rank's weights, and not from each owner's.
            if "write_on_one_rank" in events and "restart" in events:
                events.remove("restart")
            for event in events:
                if event in kinds:
                    getattr(script, event)()
    finally:
        script.training.close()
        signal.signal(signal.SIGUSR1, before)
    for step, weights in handled.items():
        np.testing.assert_array_equal(weights, after_steps[step])
    return after_steps, np.concatenate(script.model.masks, None)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.long) for n in range(6, 36))]
)
def test_a_drawn_script(two, seed):
    (dense, _), _ = two.run(act, DENSE, seed, EDITS)
    (plain, _), _ = two.run(act, COMPRESS, seed, EDITS + FAILURES)
    (first, masks), (second, _) = two.run(act, COMPRESS, seed, EDITS + FAILURES + HARMLESS)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, plain)
    start = np.concatenate(randoms(50, SHAPES), None) / 8
    found, wanted = first[-1] - start, dense[-1] - start
    assert found @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.15)
    assert np.linalg.norm(found - wanted) < 0.35 * np.linalg.norm(wanted)
    # With SGD, nothing but the script moves a weight that gets no gradient.
    if seed // 2 % 3 == 0:
        np.testing.assert_array_equal(first[-1][masks == 0], dense[-1][masks == 0])
