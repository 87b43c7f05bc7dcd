"""The command, and what a user sees when the install is wrong."""

import gzip
import os
import re
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle.distributed.launch.context.device import Device

from paddle_ext import _built_against
from paddle_ext import _launch as launch
from paddle_ext._commands.cli import main
from paddle_ext.examples import data


def command(*arguments, before="", **environment):
    script = f"import sys\n{before}\nfrom _paddle_ext_command import main; main()"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )


def test_the_demo_trains_every_optimizer_on_two_ranks():
    done = command("train", "--epochs", "3")
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^(\S+) +([\d.]+)% +([\d,]+) +([\d.]+)x", done.stdout, re.MULTILINE)
    assert [row[0] for row in rows] == [
        "Momentum",
        "ASGD",
        "BinarySGD",
        "TernarySGD",
        "AdamW",
        "AdamW+compress",
    ]
    assert all(float(row[1]) > 85 for row in rows)
    assert [round(float(row[3])) for row in rows] == [1, 1, 28, 15, 1, 21]


def write_idx(folder, spelling="{}-idx{}-ubyte.gz"):
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        labels = rng.integers(0, 10, 200, np.uint8)
        images = np.eye(10, dtype=np.uint8)[labels, :, None] * np.full(28, 255, np.uint8)
        for name, array in (("images", images), ("labels", labels)):
            raw = (
                bytes([0, 0, 8, array.ndim])
                + np.array(array.shape, ">u4").tobytes()
                + array.tobytes()
            )
            path = folder / spelling.format(f"{part}-{name}", array.ndim)
            path.write_bytes(gzip.compress(raw) if path.suffix.lower() == ".gz" else raw)
    return folder


def test_data_model_optimizer_and_ranks_are_options(tmp_path):
    (folder := tmp_path / "it's $my data").mkdir()
    options = ["--model", "MLP", "--optimizer", "ternary", "--ranks", "1", "--epochs", "10"]
    done = command("train", "--data", write_idx(folder), *options)
    assert re.search(r"TernarySGD +100.00% +0 ", done.stdout), done.stdout + done.stderr


@pytest.mark.parametrize("spelling", ["{}-idx{}-ubyte", "{}.idx{}-ubyte", "{}-IDX{}-UBYTE.GZ"])
def test_idx_files_load_as_people_save_them(tmp_path, spelling):
    (clean := tmp_path / "clean").mkdir()
    theirs, ours = data.load(write_idx(tmp_path, spelling)), data.load(write_idx(clean))
    np.testing.assert_equal(list(map(vars, theirs)), list(map(vars, ours)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "has no t10k-labels"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "can't be unpacked"),
        (lambda path: path.write_bytes(gzip.compress(b"<html>")), "not a whole idx file"),
    ],
)
def test_a_bad_data_file_is_named(tmp_path, spoil, message):
    spoil(write_idx(tmp_path) / "t10k-labels-idx1-ubyte.gz")
    with pytest.raises(SystemExit, match=message):
        main(["train", "--data", str(tmp_path)])


@pytest.mark.parametrize(
    ("part", "side", "message"),
    [
        ("t10k", 12, "training images of 10 x 28 and test images of 12 x 12"),
        ("t10k", 0, "no pixels"),
        ("train", 12, "all of one shade"),
    ],
)
def test_unfit_images_are_refused_before_training(tmp_path, part, side, message):
    raw = bytes([0, 0, 8, 3]) + np.array([200, side, side], ">u4").tobytes() + bytes(200 * side**2)
    (write_idx(tmp_path) / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(raw))
    with pytest.raises(SystemExit, match=message):
        main(["train", "--data", str(tmp_path), "--model", "mlp"])


def test_doctor_shows_what_is_in_use():
    report = command("doctor", PADDLE_EXT_ISA="Baseline", OMP_NUM_THREADS="2").stdout
    for line in (r"Paddle +3\.", "instruction set +baseline", "threads +2", "devices +cpu"):
        assert re.search(line, report)


@pytest.mark.parametrize(
    ("before", "environment", "message"),
    [
        ("sys.modules['paddle'] = None", {}, "needs PaddlePaddle: pip install paddlepaddle=="),
        ("import paddle; paddle.__version__ = '2.6.2'", {}, "can't run on Paddle 2.6.2: install"),
        ("import paddle; paddle.__version__ = '3.4.0'", {}, "can't run on Paddle 3.4.0: install"),
        ("import paddle; paddle.__version__ = '4.0.0'", {}, "3.x, but this is Paddle 4.0.0"),
        (
            "import paddle; paddle.Tensor.data_ptr = lambda _: 64",
            {},
            "lays out its tensors in a way that paddle-ext does not know",
        ),
        ("", {"PADDLE_EXT_ISA": "mmx"}, "PADDLE_EXT_ISA is 'mmx'"),
    ],
)
def test_a_wrong_install_gets_one_sentence(before, environment, message):
    done = command("doctor", before=before, **environment)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_command_prints_no_warning():
    assert command("doctor").stderr == ""


@pytest.mark.parametrize(
    ("gpus", "build", "asked", "expected"),
    [
        (2, "on", None, "gpu"),
        (8, "on", "cpu", "cpu"),
        (1, "on", None, "cpu"),
        (2, "off", None, "cpu"),
        (1, "on", "gpu", "--ranks 2 needs as many GPUs, and Paddle sees 1"),
        (2, "off, as PADDLE_EXT_CUDA asked", "gpu", "as PADDLE_EXT_CUDA asked"),
    ],
)
def test_the_demo_uses_gpus_only_where_there_are_enough(monkeypatch, gpus, build, asked, expected):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(_built_against, "CUDA", build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))

    def launched(arguments, _):
        """What Paddle's launcher will make of this command."""
        for name, _, value in (word.partition("=") for word in arguments[1:] if "=" in word):
            monkeypatch.setenv(name, value)
        found = Device.parse_device()
        assert len(found.get_selected_devices()) >= 2
        on_gpus = "-1" not in found.labels
        assert os.environ["PADDLE_DISTRI_BACKEND"] == ("nccl" if on_gpus else "gloo")
        raise ValueError("gpu" if on_gpus else "cpu")

    monkeypatch.setattr(launch, "started", launched)
    with pytest.raises(SystemExit, match=f"{expected}\\.?$"):
        main(["train", *(["--device", asked] if asked else [])])


@pytest.mark.long
def test_the_two_tower_example_retrieves_far_above_chance():
    arguments = [sys.executable, "-m", "paddle_ext.examples.two_towers", "--steps", "100"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"recall@10 among 360 test images: ([\d.]+)%", done.stdout)[1]) > 50
