"""PaddleOCR's own trainer on a small SVTR, dense and under `paddle-ext run`, with paired seeds."""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scripts.reader import drawn_word
from benchmarks.scripts.report import paired
from paddle_ext import _launch as launch

_STEPS, _RANKS, _BATCH, _HELD_OUT = 400, 2, 8, 400


def _write_words(folder: Path) -> list[str]:
    random, lines = np.random.default_rng(0), []
    for number in range(_STEPS * _RANKS * _BATCH + _HELD_OUT):
        image, word = drawn_word(random)
        image.save(folder / f"{number}.png")
        lines.append(f"{number}.png\t{word}\n")
    (folder / "digits.txt").write_text("\n".join("0123456789"))
    (folder / "Eval.txt").write_text("".join(lines[:_HELD_OUT]))
    return lines[_HELD_OUT:]


def _config(folder: Path, seed: int) -> dict[str, Any]:
    transforms = [
        {"DecodeImage": {"img_mode": "BGR", "channel_first": False}},
        {"CTCLabelEncode": None},
        {"SVTRRecResizeImg": {"image_shape": [3, 32, 64], "padding": False}},
        {"KeepKeys": {"keep_keys": ["image", "label", "length"]}},
    ]
    # Its seed does not fix its shuffling, so the list is shuffled here.
    loader = {"shuffle": False, "drop_last": True, "batch_size_per_card": _BATCH, "num_workers": 0}
    data = {"name": "SimpleDataSet", "data_dir": str(folder), "transforms": transforms}
    backbone: dict[str, Any] = {"name": "SVTRNet", "img_size": [32, 64], "embed_dim": [32, 48, 64]}
    backbone |= {"depth": [1] * 3, "num_heads": [2] * 3, "mixer": ["Global"] * 3}
    backbone |= {"out_channels": 96, "out_char_num": 16}
    run: dict[str, Any] = {"use_gpu": False, "seed": seed, "epoch_num": 1, "save_epoch_step": 1}
    run |= {"log_smooth_window": 20, "print_batch_step": 50, "eval_batch_step": [0, _STEPS]}
    run |= {"save_model_dir": str(folder / "out"), "max_text_length": 6, "use_space_char": False}
    return {
        "Global": run | {"character_dict_path": str(folder / "digits.txt")},
        "Optimizer": {
            "name": "Adam",
            "lr": {"learning_rate": 0.003},
            "regularizer": {"name": "L2", "factor": 0.00003},
        },
        "Architecture": {
            "model_type": "rec",
            "algorithm": "SVTR",
            "Backbone": backbone,
            "Neck": {"name": "SequenceEncoder", "encoder_type": "reshape"},
            "Head": {"name": "CTCHead"},
        },
        "Loss": {"name": "CTCLoss"},
        "PostProcess": {"name": "CTCLabelDecode"},
        "Metric": {"name": "RecMetric", "main_indicator": "acc"},
        **{
            part: {
                "dataset": data | {"label_file_list": [f"{folder}/{part}.txt"]},
                "loader": loader,
            }
            for part in ("Train", "Eval")
        },
    }


def _accuracy(command: list[str], folder: Path) -> float:
    with (
        tempfile.TemporaryDirectory(dir=folder) as logs,
        launch.started([*launch.command(_RANKS, Path(logs)), *command], folder / "log") as launcher,
    ):
        launcher.wait()
        log = Path(logs, "workerlog.0").read_text()
    found = re.search(r"cur metric, acc: ([\d.e-]+)", log)
    if not found or ("paddle_ext" in command) != ("times fewer than dense" in log):
        raise RuntimeError(f"The job did not run as it should:\n{log[-3000:]}")
    return 100 * float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="of PaddleOCR's repository")
    parser.add_argument("python", help="one that has PaddleOCR's requirements, and paddle-ext")
    parser.add_argument("--seeds", type=int, default=6)
    args, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        lines = _write_words(folder := Path(name))
        script = [str(args.clone.resolve() / "tools/train.py"), "-c", str(folder / "config.yml")]
        for seed in range(args.seeds):
            order = np.random.default_rng(seed).permutation(len(lines))
            (folder / "Train.txt").write_text("".join(lines[i] for i in order))
            # PyYAML takes a number for one only if it has a decimal point.
            text = json.dumps(_config(folder, seed)).replace("3e-05", "0.00003")
            (folder / "config.yml").write_text(text)
            starts = [args.python], [args.python, "-m", "paddle_ext", "run"]
            results.append([_accuracy([*start, *script], folder) for start in starts])
            print(f"seed {seed}: dense and compressed {results[-1]}", flush=True)
    print(f"| word accuracy, % | {paired(*zip(*results, strict=True))} |")


if __name__ == "__main__":
    main()
