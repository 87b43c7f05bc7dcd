import time

import numpy as np
import paddle.distributed as dist

from paddle_ext import ce
from paddle_ext.distributed._comm.gloo import GlooChannel
from paddle_ext.examples import data
from paddle_ext.examples.two_towers import Trainer

ROUNDS, STEPS = 6, 20

dist.init_parallel_env()
train, test = data.load(None)
trainer = Trainer(train.pixels, ROUNDS * STEPS)

losses = []
for _ in range(ROUNDS):
    start = time.perf_counter()
    losses += [trainer.step() for _ in range(STEPS)]
    ce.record("step_time", (time.perf_counter() - start) / STEPS * 1e3)
ce.record("train_cost", np.mean(losses))
ce.record("test_acc", trainer.recall(test.pixels, 10))
ce.record_peak_memory()
ce.record(
    "ops_per_step",
    ce.profile_ops(trainer.step, path=None if dist.get_rank() else "op_profile.json"),
)

# On two ranks, every tensor of the loss and of the optimizer travels in one such call.
sent, start_calls = [], GlooChannel._start


def counted(channel, calls, *others):
    sent.extend(tensor.numpy().nbytes for _, _, tensor in calls)
    return start_calls(channel, calls, *others)


GlooChannel._start = counted
trainer.step()
ce.record("bytes_per_step", sum(sent))
