"""Fast and 1-bit optimizers for PaddlePaddle. Importing this package changes nothing in Paddle."""

from paddle_ext import _library  # noqa: F401 - first: it registers the ops, or says what is missing

# isort: split
import paddle

from paddle_ext import optimizer

__all__ = ["install", "optimizer"]


def install() -> None:
    """Makes ``paddle.optimizer.ASGD`` ours, and adds the compressed optimizers beside it.

    Call it before the script reads ``paddle.optimizer.ASGD``. A second call changes nothing.

    Examples:
        >>> import paddle, paddle_ext
        >>> paddle_ext.install()
        >>> paddle.optimizer.ASGD is paddle_ext.optimizer.ASGD
        True
    """
    for name in optimizer.__all__:
        setattr(paddle.optimizer, name, getattr(optimizer, name))
        if name not in paddle.optimizer.__all__:
            paddle.optimizer.__all__.append(name)
    # For `from paddle.optimizer.asgd import ASGD`.
    paddle.optimizer.asgd.ASGD = optimizer.ASGD
