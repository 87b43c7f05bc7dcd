"""What a narrow ASGD history costs in accuracy, on a convex problem and on a network."""

import statistics

import numpy as np
import paddle
from paddle.nn import functional
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

from paddle_ext.examples import data, models
from paddle_ext.optimizer import ASGD

SEEDS = range(5)


def distance_to_optimum(history_dtype: str | None, seed: int) -> float:
    x, y = (part[:560] for part in load_breast_cancer(return_X_y=True))
    x, decay, batch_num = (x - x.mean(0)) / x.std(0), 0.05, 20
    solver = LogisticRegression(
        C=1 / (decay * len(y)), fit_intercept=False, solver="newton-cg", tol=1e-14
    )
    inputs, labels = (paddle.to_tensor(part, "float32").chunk(batch_num) for part in (x, y))
    weight = paddle.create_parameter(
        [30], "float32", default_initializer=paddle.nn.initializer.Constant()
    )
    optimizer = ASGD(0.1, batch_num, [weight], decay, history_dtype=history_dtype)
    rng = np.random.default_rng(seed)
    for i in np.concatenate([rng.permutation(batch_num) for _ in range(150)]):
        functional.binary_cross_entropy_with_logits(inputs[i] @ weight, labels[i]).backward()
        optimizer.set_batch_index(i)
        optimizer.step()
        optimizer.clear_grad()
    return float(np.abs(weight.numpy() - solver.fit(x, y).coef_[0]).max())


def digits(history_dtype: str | None, seed: int) -> tuple[float, float]:
    """The test accuracy and loss."""
    (train, test), batch_num = data.load(None), 20
    paddle.seed(seed)
    model, rng = models.build("mlp", 8, 8), np.random.default_rng(seed)
    optimizer = ASGD(0.05, batch_num, model.parameters(), 1e-4, history_dtype=history_dtype)
    batches = np.array_split(rng.permutation(len(train.labels)), batch_num)
    for i in np.concatenate([rng.permutation(batch_num) for _ in range(40)]):
        logits = model(paddle.to_tensor(train.pixels[batches[i]]))
        functional.cross_entropy(logits, paddle.to_tensor(train.labels[batches[i]])).backward()
        optimizer.set_batch_index(i)
        optimizer.step()
        optimizer.clear_grad()
    logits = model(paddle.to_tensor(test.pixels))
    loss = functional.cross_entropy(logits, paddle.to_tensor(test.labels)).item()
    return float(np.mean(logits.numpy().argmax(1) == test.labels)), loss


def main() -> None:
    for history_dtype in (None, "bfloat16", "int8"):
        distance = statistics.median(distance_to_optimum(history_dtype, seed) for seed in SEEDS)
        accuracy, loss = np.mean([digits(history_dtype, seed) for seed in SEEDS], axis=0)
        print(
            f"{history_dtype or 'float32':9} {distance:.1e} from the optimum; "
            f"digits {accuracy:.2%}, test loss {loss:.5f}"
        )


if __name__ == "__main__":
    main()
