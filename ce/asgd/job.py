import time

import numpy as np
import paddle

from paddle_ext import ce
from paddle_ext.examples import data, models
from paddle_ext.optimizer import ASGD

BATCHES, EPOCHS = 4, 40

paddle.seed(0)
train, test = data.load(None)
model = models.build("mlp", 8, 8)
optimizer = ASGD(0.1, BATCHES, model.parameters(), weight_decay=1e-4)


def step(index=0):
    logits = model(paddle.to_tensor(train.pixels[index::BATCHES]))
    loss = paddle.nn.functional.cross_entropy(
        logits, paddle.to_tensor(train.labels[index::BATCHES])
    )
    loss.backward()
    optimizer.set_batch_index(index)
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


rng = np.random.default_rng(0)
for epoch in range(EPOCHS):
    start = time.perf_counter()
    losses = [step(index) for index in rng.permutation(BATCHES)]
    if epoch % 4 == 0:
        ce.record("step_time", (time.perf_counter() - start) / BATCHES * 1e3)
ce.record("train_cost", np.mean(losses))
ce.record(
    "test_acc", np.mean(model(paddle.to_tensor(test.pixels)).numpy().argmax(1) == test.labels)
)
ce.record_peak_memory()
ce.record("ops_per_step", ce.profile_ops(step))
