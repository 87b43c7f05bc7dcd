"""Lets the ranks of `paddleformers-cli`, which assumes GPUs, run on the CPU."""

import atexit
import os
import sys
from pathlib import Path

if "PADDLE_TRAINER_ID" in os.environ:
    import paddle

    sys.path.append(str(Path(__file__).parents[3]))
    from benchmarks import fleet_on_cpu

    paddle.device.synchronize = lambda *args: None
    paddle.Tensor.cuda = lambda self, *args, **kwargs: self
    fleet_on_cpu.use_a_store_for_each_group()
    (stand_ins := fleet_on_cpu.as_on_a_gpu()).__enter__()
    atexit.register(stand_ins.__exit__, None, None, None)
