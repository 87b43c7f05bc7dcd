"""A part of `benchmarks.step_time`: steps whose set of gradients changes, as among experts."""

import functools
import itertools
from typing import Any

import numpy as np
import paddle

from benchmarks.sizes import transformer_base
from benchmarks.timing import Step, dynamic_params, medians
from paddle_ext.optimizer import ASGD, AdamW, BinaryAdamW, BinarySGD

# So few are left out that the steps differ in little but their plans.
_LEFT_OUT, _SETS = 4, 60


def _step(make: Any, params: list[Any], changes: bool) -> Step:
    rng, optimizer = np.random.default_rng(0), make(parameters=params)
    optimizer.step()
    sets = [rng.choice(len(params), _LEFT_OUT, replace=False).tolist() for _ in range(_SETS)]
    turns = itertools.cycle(sets if changes else sets[:1])

    def step() -> None:
        left_out = [params[i] for i in next(turns)]
        for param in left_out:
            param.stop_gradient = True
        optimizer.step()
        for param in left_out:
            param.stop_gradient = False

    return step


def compare(divisor: int) -> None:
    params = dynamic_params(transformer_base(divisor))
    print(f"\na set of gradients that changes in each step, 1/{divisor} of the full size")
    for name, make in {
        "ASGD": functools.partial(ASGD, batch_num=4),
        "AdamW": AdamW,
        "BinarySGD": BinarySGD,
        "BinaryAdamW": BinaryAdamW,
        "stock AdamW": paddle.optimizer.AdamW,
    }.items():
        steps = {str(changes): _step(make, params, changes) for changes in (False, True)}
        steady, changing = medians(steps, _SETS).values()
        print(f"  {name:14}{steady:8.3f} ms steady {changing:8.3f} ms {changing / steady:6.2f} ×")
