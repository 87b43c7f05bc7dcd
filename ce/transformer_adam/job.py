import time

import numpy as np
import paddle
from paddle import nn

from paddle_ext import ce
from paddle_ext.passes import fuse_optimizer_ops

WORDS, WIDTH, LENGTH, BATCH = 8, 16, 4, 16
ROUNDS, STEPS = 6, 10


class Transformer(nn.Layer):
    """Transformer-base's layers and parameters, but narrow."""

    def __init__(self):
        super().__init__()
        sizes = {"d_model": WIDTH, "nhead": 2, "dim_feedforward": 2 * WIDTH, "dropout": 0.0}
        self.source, self.target = nn.Embedding(WORDS, WIDTH), nn.Embedding(WORDS, WIDTH)
        self.encoder = nn.LayerList(
            nn.TransformerEncoderLayer(**sizes, normalize_before=True, bias_attr=[False, None])
            for _ in range(6)
        )
        self.decoder = nn.LayerList(
            nn.TransformerDecoderLayer(
                **sizes, normalize_before=True, bias_attr=[False, False, None]
            )
            for _ in range(6)
        )
        self.head = nn.Linear(WIDTH, WORDS, bias_attr=False)

    def forward(self, source, target):
        memory, x = self.source(source), self.target(target)
        for layer in self.encoder:
            memory = layer(memory)
        for layer in self.decoder:
            x = layer(x, memory)
        return self.head(x)


paddle.enable_static()
paddle.seed(0)
words = paddle.static.data("words", [BATCH, LENGTH], "int64")
model = Transformer()
assert len(model.parameters()) == 183
logits = model(words, words)
loss = nn.functional.cross_entropy(logits, words.unsqueeze(-1))
paddle.optimizer.Adam(0.008).minimize(loss)
fuse_optimizer_ops(paddle.static.default_main_program())
executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
rng = np.random.default_rng(0)


def step():
    """Every batch is new, so its accuracy is that on unseen data."""
    fed = rng.integers(WORDS, size=(BATCH, LENGTH))
    cost, scores = executor.run(feed={"words": fed}, fetch_list=[loss, logits])
    return cost, np.mean(scores.argmax(-1) == fed)


results = []
for _ in range(ROUNDS):
    start = time.perf_counter()
    results += [step() for _ in range(STEPS)]
    ce.record("step_time", (time.perf_counter() - start) / STEPS * 1e3)
costs, accuracies = zip(*results, strict=True)
ce.record("train_cost", np.mean(costs))
ce.record("test_acc", np.mean(accuracies[-STEPS:]))
ce.record_peak_memory()
ce.record("ops_per_step", ce.profile_ops(step))
