import os
import shutil
from pathlib import Path

import devices
import pytest

from benchmarks.gpu import launchers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # One worker runs them all, so that the launchers are built once.
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.xdist_group("gpu"))


@pytest.fixture(scope="session")
def cuda(tmp_path_factory):
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no GPU: nvidia-smi is not on the PATH")
    torch = pytest.importorskip("torch", reason="PyTorch provides the GPU's memory")
    if not (torch.cuda.is_available() and shutil.which("nvcc")):
        pytest.skip("PyTorch sees no GPU, or nvcc is not on the PATH")
    return devices.Cuda(launchers.build_for_this_gpu(tmp_path_factory.mktemp("cuda")))


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    # A misaligned wide load would fault on a GPU, so it traps here.
    checks = ["-fsanitize=alignment,shift-exponent,bounds", "-fsanitize-undefined-trap-on-error"]
    # Its checks of the stack can't follow coroutines.
    asan = ["-fsanitize=address", "--param=asan-stack=0"] if devices.UNDER_ASAN else []
    compiler = [*launchers.HOST, f"-I{Path(__file__).with_name('emulator')}", *checks, *asan]
    # An old driver, whose small tables make a test cross from one launch to the next sooner.
    os.environ.setdefault("EMULATED_DRIVER", "12000")
    folder = tmp_path_factory.mktemp("emulated")
    return devices.Emulated(launchers.build(folder, [*compiler, "-xc++"], ["c++", *asan]))


@pytest.fixture(params=["cuda", "emulated"])
def device(request):
    chosen = request.getfixturevalue(request.param)
    chosen.skew = 0
    return chosen
