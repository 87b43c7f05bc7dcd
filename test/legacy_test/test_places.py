"""Which device a tensor's work goes to, and errors of the library's helpers."""

from types import SimpleNamespace

import paddle
import pytest

from paddle_ext import _library
from paddle_ext._paddle import devices, modes


def at(kind, size=1):
    """No build without a GPU can make such tensors."""
    tests = {
        f"is_{one}_place": lambda one=one: one == kind for one in ("cpu", "gpu", "cuda_pinned")
    }
    return SimpleNamespace(shape=[size], place=SimpleNamespace(**tests, gpu_device_id=lambda: 3))


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ([at("cpu"), at("cpu")], "Place(cpu)"),
        ([at("cuda_pinned")], "current"),
        ([at("cpu"), at("cuda_pinned")], "current"),
        ([at("cuda_pinned"), at("gpu")], "gpu:3"),
        ([at("cpu", 0), at("gpu")], "gpu:3"),
    ],
)
def test_pinned_tensors_are_worked_on_by_the_current_device(monkeypatch, tensors, expected):
    monkeypatch.setattr(paddle, "CUDAPlace", "gpu:{}".format)
    monkeypatch.setattr(modes.framework, "_current_expected_place", lambda: "current")
    assert str(devices.device_of(*tensors)) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda: _library.set_gloo_timeout(12345, 1),
        lambda: _library.release_group(12345, True),
        lambda: _library.narrow(paddle.ones([1]), 0, [1] * 20),
    ],
)
def test_an_exception_in_the_library_is_raised_and_does_not_abort(dynamic, call):
    with pytest.raises((ValueError, RuntimeError), match=r"12345|20"):
        call()
