"""Trains with PaddleClas's engine, as its tools/train.py does. It knows nothing of paddle-ext."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

# The engine imports itself as `ppcls`, as in a clone of its repository.
sys.path += importlib.util.find_spec("paddleclas").submodule_search_locations

from ppcls import arch
from ppcls.arch.backbone.legendary_models.resnet import BasicBlock, ConvBNLayer
from ppcls.engine.engine import Engine
from ppcls.utils import config


def resnet8(class_num):
    """The suite's own blocks. Its smallest ResNet takes too long on a CPU."""
    return nn.Sequential(
        ConvBNLayer(3, 16, 3, act="relu"),
        BasicBlock(16, 16, 1),
        BasicBlock(16, 32, 2, shortcut=False),
        BasicBlock(32, 64, 2, shortcut=False),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Linear(64, class_num),
    )


arch.ResNet8 = resnet8
# This release of the suite is from before Paddle had tensors with no axis.
to_numpy = paddle.Tensor.numpy
paddle.Tensor.numpy = lambda *args: np.atleast_1d(to_numpy(*args))

args = config.parse_args()
settings = config.get_config(args.config, args.override)
settings.profiler_options = None
engine = Engine(settings, mode="train")
engine.train()

engine.model.eval()
with paddle.no_grad():
    losses = [
        engine.train_loss_func(engine.model(images), labels.reshape([-1, 1]))["loss"].item()
        for images, labels in engine.eval_dataloader
    ]
weights = [param for param in engine.model.parameters() if not param.stop_gradient]
result = {
    "loss": sum(losses) / len(losses),
    # It counts the steps before a resume only if the optimizer's state was loaded.
    "steps": engine.lr_sch[0].last_epoch,
    "weights": sum(param.astype("float64").sum().item() for param in weights),
}
Path(engine.output_dir, f"result{paddle.distributed.get_rank()}.json").write_text(
    json.dumps(result)
)
