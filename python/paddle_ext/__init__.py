"""Fast and 1-bit optimizers for PaddlePaddle. Importing this package changes nothing in Paddle."""

from paddle_ext import _run_as_module  # noqa: F401 - before Paddle is imported

# isort: split
from paddle_ext import _library  # noqa: F401 - it registers the ops, or says what is missing

# isort: split
from paddle_ext import _admission  # noqa: F401 - before anything relies on an untested Paddle

# isort: split
import paddle

from paddle_ext import ce, distributed, monitor, nn, optimizer, passes

__all__ = ["ce", "distributed", "install", "monitor", "nn", "optimizer", "passes"]


def install() -> None:
    """Makes ``paddle.optimizer.ASGD`` ours, and adds the compressed optimizers beside it.

    Stock ``Adam`` and ``AdamW`` stay. Call it before the script reads ``paddle.optimizer.ASGD``.
    A second call changes nothing.

    Examples:
        >>> import paddle, paddle_ext
        >>> paddle_ext.install()
        >>> paddle.optimizer.ASGD is paddle_ext.optimizer.ASGD
        True
    """
    for name in sorted({*optimizer.__all__} - {"Adam", "AdamW"}):
        setattr(paddle.optimizer, name, getattr(optimizer, name))
        if name not in paddle.optimizer.__all__:
            paddle.optimizer.__all__.append(name)
    # For `from paddle.optimizer.asgd import ASGD`, which Paddle 2.6 lacks.
    if hasattr(paddle.optimizer, "asgd"):
        paddle.optimizer.asgd.ASGD = optimizer.ASGD
