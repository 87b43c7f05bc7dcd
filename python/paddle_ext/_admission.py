"""Admits a release of Paddle that is later than those we have tested, if quick checks pass."""

import numpy as np
import paddle

from paddle_ext._paddle import signatures, versions


def _differences_of_an_op() -> list[str]:
    """All ops reach their kernels by the same glue, so one call tries it. Adam's first direction is
    the gradient's sign."""
    # These rely on the parts whose signatures have just been checked.
    from paddle_ext import _ops
    from paddle_ext._paddle import devices, modes, storage

    x, grad = np.random.default_rng(0).standard_normal((2, 512), np.float32)
    with modes.eagerly(), devices.on(paddle.CPUPlace()), paddle.no_grad():
        try:
            param = storage.upload(x.copy())
            _ops.adam_(
                param=[param],
                grad=[storage.upload(grad)],
                learning_rate=paddle.full([1], 0.5, "float32"),
                moment1=[paddle.zeros_like(param)],
                moment2=[paddle.zeros_like(param)],
                beta1_pow=[paddle.full([1], 0.9, "float32")],
                beta2_pow=[paddle.full([1], 0.999, "float32")],
            )
            is_right = np.allclose(param.numpy(), x - 0.5 * np.sign(grad), 1e-3, 1e-4)
        except Exception as error:
            return [f"a small run of adam_ raises {error!r}"]
    return [] if is_right else ["adam_ gives wrong values"]


if not versions.is_tested() and (_found := signatures.differences() or _differences_of_an_op()):
    raise ImportError(
        f"Paddle {paddle.__version__} differs from the releases that paddle-ext knows: "
        f"{'; '.join(_found)}. Install Paddle 3.3, or a later paddle-ext."
    )
