"""Admits a release of Paddle that is later than those we have tested, if quick checks pass."""

import paddle

from paddle_ext._paddle import signatures, versions


def _differences() -> list[str]:
    if found := signatures.differences():
        return found
    # It stands on the parts that have just been checked.
    from paddle_ext._admission import trials

    return trials.failures()


if not versions.is_tested() and (_found := _differences()):
    raise ImportError(
        f"Paddle {paddle.__version__} differs from the releases that paddle-ext knows: "
        f"{'; '.join(_found)}. Install Paddle 3.3, or a later paddle-ext."
    )
