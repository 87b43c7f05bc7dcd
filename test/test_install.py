"""What the build finds out, and which devices and releases of Paddle are admitted."""

import importlib
import os
import site
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest
from paddle.distributed.fleet.utils import hybrid_parallel_util, tensor_fusion_helper

from paddle_ext import _admission, _built_against
from paddle_ext._paddle import direct, support
from paddle_ext.distributed._hooks.run import Automatic
from paddle_ext.optimizer import AdamW

ROOT = Path(__file__).parents[1]
CUDA_12, CUDA_13 = "50 60 70 75 80 86 89 90", "75 80 86 89 90 100 103 120"


@pytest.fixture
def survey(tmp_path):
    """Runs it beside a GPU Paddle that can't be imported, and tools that only print."""
    (tmp_path / "paddle/version").mkdir(parents=True)
    (tmp_path / "paddle/__init__.py").write_text("raise OSError('no driver')")
    (tmp_path / "paddle/version/__init__.py").write_text(
        "full_version, cuda_version = '3.4.0', '12.6'"
    )

    def run(known=CUDA_12, gpus="", trial="true", **variables):
        listed = " ".join(f"sm_{one}" for one in known.split())
        tools = {"nvcc": f'[ "$1" = --list-gpu-code ] && echo {listed} || {{ {trial}; }}'}
        for name, text in (tools | {"nvidia-smi": f"printf '%s\\n' {gpus}"}).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)
        own = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"} | variables
        command = [sys.executable, ROOT / "cmake/survey.py"]
        done = subprocess.run(command, env=own, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else done.stdout

    return run


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "architectures [=[70-real;75-real;80-real;90]"),
        ({"known": CUDA_13}, "[=[75-real;80-real;90-real;100-real;120]"),
        ({"gpus": "8.6 7.0 8.6"}, "[=[70-real;86]"),
        ({"gpus": "12.0"}, "[=[90]"),
        ({"CUDAARCHS": "80;90"}, "[=[80;90]"),
        ({"PADDLE_EXT_CUDA": "off"}, "off, as PADDLE_EXT_CUDA asked"),
        ({"PADDLE_EXT_CUDA": "maybe"}, "must be ON or OFF, but is 'MAYBE'"),
        ({"known": CUDA_13, "gpus": "7.0"}, "sm_70: use CUDA 12's"),
        ({"gpus": "6.1"}, "older than Volta"),
        ({"CUDACXX": "/no/nvcc"}, "GPU kernels need nvcc"),
        (
            {"trial": "echo unsupported GNU version >&2; false"},
            "GNU version\n\nName a C++ compiler",
        ),
    ],
    ids=str,
)
def test_a_gpu_paddle_gets_kernels_or_an_error(survey, options, said):
    assert said in survey(**options)


def test_an_isolated_build_finds_the_users_own_paddle(survey, tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("survey", ROOT / "cmake/survey.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.find_paddle() == Path(paddle.__file__).parent.resolve()
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    assert module.find_paddle() == (tmp_path / "paddle").resolve()


@pytest.mark.parametrize(
    ("kind", "is_rocm", "said"),
    [
        ("gpu", False, "built without CUDA: it is off, as asked. With nvcc on PATH, run this"),
        ("gpu", True, "GPUs only, but this job is on a DCU"),
        ("xpu", False, "GPUs only, but this job is on .*xpu"),
    ],
)
def test_a_device_without_kernels_is_refused_at_the_start(monkeypatch, kind, is_rocm, said):
    tests = {f"is_{x}_place": lambda x=x: x == kind for x in ("cpu", "gpu", "cuda_pinned")}
    place, check = SimpleNamespace(name=kind, **tests), support.check_place
    monkeypatch.setattr(support, "check_place", lambda _: check(place))
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: is_rocm)
    monkeypatch.setattr(_built_against, "CUDA", "off, as asked")
    with paddle.base.dygraph.guard():
        params = paddle.nn.Linear(2, 2).parameters()
        with pytest.raises(NotImplementedError, match=said):
            AdamW(parameters=params)
        run = Automatic(None, print)
        try:
            with pytest.raises(NotImplementedError, match=said):
                paddle.optimizer.SGD(parameters=params)
        finally:
            run.close()


@pytest.fixture
def on_a_later_paddle(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "3.4.0")
    return lambda: importlib.reload(_admission)


def test_a_later_paddle_is_admitted_unless_a_part_differs(on_a_later_paddle, monkeypatch):
    on_a_later_paddle()
    monkeypatch.setattr(hybrid_parallel_util, "_apply_collective_grads_eager", lambda a, b: None)
    monkeypatch.setattr(tensor_fusion_helper, "ShardingGradView", Path)
    monkeypatch.delattr(tensor_fusion_helper.FusedCommBuffer, "sync_params")
    with pytest.raises(ImportError) as caught:
        on_a_later_paddle()
    for said in (
        "takes (a, b), and not (parameters,",
        "no longer has _index",
        "sync_params is gone",
    ):
        assert said in str(caught.value)


def test_a_later_paddle_on_which_an_op_does_nothing_is_refused(on_a_later_paddle, monkeypatch):
    monkeypatch.setattr(direct, "call", lambda *_: None)
    with pytest.raises(ImportError, match="adam_ gives wrong values"):
        on_a_later_paddle()
