"""Published models in Paddle, and a check that they compute what the published code does."""

import functools
import os
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle
from safetensors.numpy import load_file

from examples.finetune_gpt2 import GPT2, model_folder

# By the variable that may name a folder in its place. The ranks inherit those.
SOURCES = {"GPT2_WEIGHTS": "distilbert/distilgpt2", "RESNET_WEIGHTS": "timm/resnet18.a1_in1k"}


def folder(variable: str) -> Path:
    return model_folder(os.environ.get(variable) or SOURCES[variable])


def found_beforehand() -> Any:
    """For ranks that are started inside."""
    return mock.patch.dict(os.environ, GPT2_WEIGHTS=str(folder("GPT2_WEIGHTS")))


def gpt2() -> paddle.nn.Layer:
    return GPT2(folder("GPT2_WEIGHTS"))


class _Adapted(paddle.nn.Layer):
    """A frozen layer, and a change of low rank that starts as zero (LoRA; Hu et al., 2021)."""

    def __init__(self, frozen: Any, rank: int) -> None:
        super().__init__()
        (inputs, outputs), zeros = frozen.weight.shape, paddle.nn.initializer.Constant()
        self.frozen, self.down = frozen, paddle.nn.Linear(inputs, rank, bias_attr=False)
        self.up = paddle.nn.Linear(rank, outputs, zeros, False)

    def forward(self, x: Any) -> Any:
        return self.frozen(x) + 2 * self.up(self.down(x))


def _normalise_and_scale(layer: Any, x: Any) -> Any:
    """Paddle's CPU kernel leaves a frozen weight out of the input's gradient."""
    return paddle.nn.functional.layer_norm(x, x.shape[-1:]) * layer.weight + layer.bias


def gpt2_with_lora(rank: int, tokens: Any) -> paddle.nn.Layer:
    """It knows only these tokens, which shortens a step's time."""
    model = gpt2()
    rows = model.wte.weight.numpy()[tokens]
    model.wte = paddle.nn.Embedding(*rows.shape)
    model.wte.weight.set_value(rows)
    for param in model.parameters():
        param.stop_gradient = True
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.LayerNorm):
            layer.forward = functools.partial(_normalise_and_scale, layer)
    for layers in (part for block in model.h for part in (block.attn, block.mlp)):
        for name, layer in list(layers.items()):
            layers[name] = _Adapted(layer, rank)
    return model


def resnet18() -> paddle.nn.Layer:
    saved = load_file(folder("RESNET_WEIGHTS") / "model.safetensors")
    saved["fc.weight"] = saved["fc.weight"].T.copy()
    model = paddle.vision.models.resnet18()
    names = {
        name: name.replace("_mean", "running_mean").replace("_variance", "running_var")
        for name in model.state_dict()
    }
    model.set_state_dict({name: saved[theirs] for name, theirs in names.items()})
    return model


def _convolve_at_once(layer: Any, x: Any) -> Any:
    """The same convolution, as one matrix product. Paddle's CPU kernel makes one for each image."""
    size, stride = layer._kernel_size[0], layer._stride[0]
    patches = paddle.nn.functional.unfold(x, size, stride, size // 2).transpose([0, 2, 1])
    y = paddle.matmul(patches.flatten(0, 1), layer.weight.flatten(1), transpose_y=True)
    side = -(-x.shape[2] // stride)
    return y.reshape([-1, side, side, y.shape[1]]).transpose([0, 3, 1, 2])


def resnet18_for_grey_images(classes: int) -> paddle.nn.Layer:
    """With a new last layer. The first one sees the same grey in all three colours."""
    model = resnet18()
    grey = paddle.nn.Conv2D(1, 64, 7, 2, 3, bias_attr=False)
    grey.weight.set_value(model.conv1.weight.sum(axis=1, keepdim=True))
    model.conv1, model.fc = grey, paddle.nn.Linear(512, classes)
    for layer in (*model.layer3.sublayers(), *model.layer4.sublayers()):
        if isinstance(layer, paddle.nn.Conv2D):
            layer.forward = functools.partial(_convolve_at_once, layer)
    return model


def torch_gpt2() -> Any:
    import transformers

    return transformers.GPT2LMHeadModel.from_pretrained(folder("GPT2_WEIGHTS")).eval()


def check_logits() -> None:
    import torch

    tokens = np.random.default_rng(0).integers(50_000, size=(2, 64))
    wanted = torch_gpt2()(torch.from_numpy(tokens)).logits.detach().numpy()
    error, largest = abs(gpt2()(paddle.to_tensor(tokens)).numpy() - wanted).max(), abs(wanted).max()
    print(f"GPT-2's logits, of up to {largest:.0f}, are within {error:.1e} of `transformers`'.")
    if not error < 1e-4 * largest:
        raise RuntimeError("Our GPT-2 is not the published model.")
