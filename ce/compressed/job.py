import time

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import ce
from paddle_ext.examples import data, models
from paddle_ext.optimizer import BinaryAdamW

ROUNDS, STEPS = 10, 20

dist.init_parallel_env()
paddle.seed(0)
train, test = data.load(None)
model = models.build("mlp", 8, 8)
schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.005, ROUNDS * STEPS)
optimizer = BinaryAdamW(schedule, parameters=model.parameters())
rng = np.random.default_rng(dist.get_rank())


def step():
    rows = rng.integers(len(train.labels), size=32)
    logits = model(paddle.to_tensor(train.pixels[rows]))
    loss = paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(train.labels[rows]))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    schedule.step()
    return loss.item()


losses = []
for _ in range(ROUNDS):
    start = time.perf_counter()
    losses += [step() for _ in range(STEPS)]
    ce.record("step_time", (time.perf_counter() - start) / STEPS * 1e3)
# Another machine's rounding flips some signs, so only the whole run's mean is steady.
ce.record("train_cost", np.mean(losses))
ce.record(
    "test_acc", np.mean(model(paddle.to_tensor(test.pixels)).numpy().argmax(1) == test.labels)
)
ce.record("bytes_per_step", optimizer.stats.bytes_sent / optimizer.stats.steps)
ce.record_peak_memory()
ce.record("ops_per_step", ce.profile_ops(step, **({"path": None} if dist.get_rank() else {})))
