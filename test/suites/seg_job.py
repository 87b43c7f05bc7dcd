"""Trains PaddleSeg's smallest model to tell clothes from the background. Usage: OUTPUT STEPS"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddleseg import core, models, transforms

output, steps = sys.argv[1], int(sys.argv[2])


class Clothes(paddle.io.Dataset):
    def __init__(self, numbers):
        self.numbers = numbers
        self.read = transforms.Compose([transforms.Resize((64, 64)), transforms.Normalize()])

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        image = self.read({"img": f"images/train{self.numbers[index]}.png", "trans_info": []})[
            "img"
        ]
        return {"img": image, "label": (image[0] > -0.6).astype("int64")}


def held_out_loss():
    (batch,) = paddle.io.DataLoader(Clothes(range(64)), batch_size=64)
    with paddle.no_grad():
        return criterion(model(batch["img"])[0], batch["label"]).item()


paddle.seed(1)
# Its own cross-entropy multiplies floats by integers, which Paddle 3 refuses.
model, criterion = models.PPHumanSegLite(2), paddle.nn.CrossEntropyLoss(axis=1)
before = held_out_loss()
core.train(
    model,
    Clothes(range(64, 64 + 8 * steps)),
    optimizer=paddle.optimizer.Momentum(0.02, parameters=model.parameters()),
    save_dir=output,
    iters=steps,
    batch_size=4,
    # Its log line is from before Paddle had tensors with no axis.
    log_iters=steps + 1,
    losses={"types": [criterion], "coef": [1]},
)
model.train()
weights = [param for param in model.parameters() if not param.stop_gradient]
result = {
    "before": before,
    "loss": held_out_loss(),
    "weights": sum(np.sum(param.numpy(), dtype=float) for param in weights),
}
Path(output, f"result{paddle.distributed.get_rank()}.json").write_text(json.dumps(result))
