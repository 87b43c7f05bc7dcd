"""What only a real GPU, or its compiler, can show."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import reference
from benchmarks.gpu import launchers
from benchmarks.gpu.launchers import Buffer
from reference import assert_close


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
@pytest.mark.parametrize("source", launchers.KERNELS, ids=lambda path: path.name)
def test_the_kernels_compile_with_their_values_in_registers(source, tmp_path):
    flags = ["-arch=sm_90", "-Xptxas=-v", "--Werror=all-warnings", "-c", "-o", tmp_path / "out.o"]
    done = subprocess.run(
        [*launchers.NVCC, *flags, source], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    frames = re.findall(r"properties for \S*ProcessAll\S*\s+(\d+) bytes stack frame", done.stderr)
    # Format 1's plain code keeps whole blocks in each thread's memory.
    assert set(frames) == {"0"} or source.parent.name == "format1", done.stderr


def test_more_than_two_billion_elements(cuda):
    torch, numel, tail = cuda.torch, 2**31 + 300, 300
    if torch.cuda.mem_get_info()[0] < 22 * numel:
        pytest.skip("it needs 44 GiB of free GPU memory")
    arrays = [torch.zeros(numel, device="cuda") for _ in range(5)]
    weight, grad, first, second, third = (Buffer(x.data_ptr(), "float32", x) for x in arrays)
    (values,) = reference.randoms(0, [(tail,)])
    arrays[1][-tail:] = torch.from_numpy(values).float().cuda()
    weights, rate = (
        {"param": weight, "exact": weight},
        {"learning_rate": cuda.put([0.1]), "lr_scale": 1},
    )
    common = {"weights": weights, "grad": grad, "numel": numel}

    def assert_moved_by(direction):
        assert_close([arrays[0][-tail:].cpu().numpy()], [-0.1 * direction])
        assert not arrays[0][:-tail].any()
        for array in (arrays[0], *arrays[2:]):
            array.zero_()

    cuda.run(
        "asgd",
        [common | {"d": first, "y": second, "m": cuda.zeros(1, "int64"), "batch_num": 1}],
        **rate,
    )
    assert_moved_by(values)
    powers = {"beta1_pow": cuda.put([0.5]), "beta2_pow": cuda.put([0.5])}
    cuda.run(
        "adam",
        [common | powers | {"moment1": first, "moment2": second}],
        **rate,
        beta1=0.5,
        beta2=0.5,
        epsilon=1,
    )
    assert_moved_by(values / (np.abs(values) + 1))

    blocks, span = -(-numel // 256), {"numel": numel, "step": cuda.zeros(1, "int64")}
    rooms = [torch.zeros(blocks * 34, dtype=torch.uint8, device="cuda") for _ in range(2)]
    up, down = (
        {"data": Buffer(x.data_ptr(), "uint8", x), "shards": 1, "length": blocks, "codec": 1}
        for x in rooms
    )
    cuda.run("encode", [{"span": span, "grad": grad, "residual": first}], packets=up)
    cuda.run(
        "reduce",
        [{"span": span, "residual": second}],
        received=up,
        packets=down,
        sources=1,
        world_size=1,
    )
    apply = rate | {"arrival": {"packets": down, "sources": 1, "leg": 1}}
    cuda.run(
        "momentum",
        [{"span": span, "weights": weights, "velocity": third}],
        apply=apply,
        rule={"rescale_grad": 1},
    )
    owed = (arrays[2][-tail:] + arrays[3][-tail:]).cpu().numpy()
    assert 0 < np.linalg.norm(owed) < 2 * np.linalg.norm(values)
    assert_moved_by(values - owed)

    arrays[1][-1], found = np.nan, cuda.zeros(1, "bool")
    cuda.run("check", [{"grad": grad, "numel": numel}], limit=1e32, found=found)
    assert cuda.get(found).item()
