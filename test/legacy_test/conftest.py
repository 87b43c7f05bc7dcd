import pytest

from flows import COUPLED, MODES, OPTIMIZERS, in_mode


@pytest.fixture(params=MODES)
def mode(request):
    with in_mode(request.param):
        yield request.param


@pytest.fixture
def dynamic():
    with in_mode("dynamic"):
        yield


# TernaryAdamW differs from BinaryAdamW only as TernarySGD does from BinarySGD.
@pytest.fixture(params=[name for name in OPTIMIZERS if name != "ternary_adamw"])
def kind(request):
    """An optimizer's class, and its reference."""
    return OPTIMIZERS[request.param]


@pytest.fixture(params=COUPLED)
def coupled_kind(request):
    return OPTIMIZERS[request.param]
