"""Fast and 1-bit optimizers for PaddlePaddle. Importing this package changes nothing in Paddle."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddle_ext import optimizer

__all__ = ["install", "optimizer"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `paddle-ext doctor` can start where Paddle is missing.
    if name == "optimizer":
        return importlib.import_module("paddle_ext.optimizer")
    raise AttributeError(f"module 'paddle_ext' has no attribute {name!r}")


def install() -> None:
    """Makes ``paddle.optimizer.ASGD`` ours, and adds the compressed optimizers beside it.

    Call it before the script reads ``paddle.optimizer.ASGD``. A second call changes nothing.

    Examples:
        >>> import paddle, paddle_ext
        >>> paddle_ext.install()
        >>> paddle.optimizer.ASGD is paddle_ext.optimizer.ASGD
        True
    """
    ours = importlib.import_module("paddle_ext.optimizer")
    stock = importlib.import_module("paddle.optimizer")
    for name in ours.__all__:
        setattr(stock, name, getattr(ours, name))
        if name not in stock.__all__:
            stock.__all__.append(name)
    # For `from paddle.optimizer.asgd import ASGD`.
    vars(stock.asgd)["ASGD"] = ours.ASGD
