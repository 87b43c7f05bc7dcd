"""The contrastive loss on given features and in a small model, with that model's reference."""

import numpy as np
import paddle

import reference
from paddle_ext.nn import ContrastiveLoss, contrastive_loss


def loss_and_gradients(image, text, scale, dtype="float32", **options):
    inputs = [paddle.to_tensor(reference.stored(x, dtype)) for x in (image, text)]
    inputs.append(paddle.to_tensor([scale], "float64" if dtype == "float64" else "float32"))
    for x in inputs:
        x.stop_gradient = False
    (loss := contrastive_loss(*inputs, **options)).backward()
    image, text, scale = (x.grad.astype("float64").numpy() for x in inputs)
    return loss.item(), image, text, scale.item()


class Towers(paddle.nn.Layer):
    def __init__(self, **options):
        super().__init__()
        paddle.seed(0)
        start = paddle.nn.initializer.Constant(0.5)
        self.log_scale = self.create_parameter([1], default_initializer=start)
        self.image, self.text = (paddle.nn.Linear(6, 5, bias_attr=False) for _ in range(2))
        self.criterion = ContrastiveLoss(**options)

    def forward(self, images, texts):
        return self.criterion(self.image(images), self.text(texts), self.log_scale.exp())


def tower_inputs(step, count):
    return [x.astype("float32") for x in reference.pairs(step, count, 6)]


def tower_reference(params, images, texts):
    """The loss, then the gradient of each parameter."""
    log_scale, image, text = (np.asarray(x, np.float64) for x in params)
    scale = np.exp(log_scale)
    loss, *slopes = reference.clip_loss(images @ image, texts @ text, scale)
    return [loss, slopes[2] * scale, images.T @ slopes[0], texts.T @ slopes[1]]
