"""Real images for the demo: scikit-learn's digits, or Fashion-MNIST from a folder."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CLASSES = 10


@dataclass(frozen=True)
class Images:
    pixels: NDArray[np.float32]  # [count, 1, height, width], standardised
    labels: NDArray[np.int64]


def load(folder: Path | None) -> tuple[Images, Images]:
    """The training and the test set."""
    parts = _digits() if folder is None else [_idx_pair(folder, part) for part in ("train", "t10k")]
    mean, deviation = parts[0][0].mean(dtype=np.float32), parts[0][0].std(dtype=np.float32)
    train, test = (
        Images((pixels[:, None].astype(np.float32) - mean) / deviation, labels.astype(np.int64))
        for pixels, labels in parts
    )
    return train, test


def _digits() -> list[tuple[Any, Any]]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise ImportError("The digits come with scikit-learn: pip install scikit-learn") from None
    digits = load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    return [(digits.images[rows], digits.target[rows]) for rows in (~held_out, held_out)]


def _idx_pair(folder: Path, part: str) -> tuple[Any, Any]:
    pixels, labels = _idx(folder, f"{part}-images", 3), _idx(folder, f"{part}-labels", 1)
    if len(pixels) != len(labels) or not len(labels) or labels.max() >= CLASSES:
        raise ValueError(
            f"{folder} has {len(pixels)} {part} images and {len(labels)} labels; they must be "
            f"equally many, with labels below {CLASSES}."
        )
    if not pixels.size or (part == "train" and pixels.min() == pixels.max()):
        raise ValueError(f"{folder} has {part} images with no pixels, or all of one shade.")
    return pixels, labels


def _idx(folder: Path, stem: str, axes: int) -> Any:
    # Unpacking tools and mirrors spell the name with either a hyphen or a dot before "idx".
    names = {f"{stem}{joint}idx{axes}-ubyte{end}" for joint in "-." for end in ("", ".gz")}
    paths = sorted(
        path for path in folder.iterdir() if path.name.lower() in names and path.is_file()
    )
    if not paths:
        raise ValueError(f"{folder} has no {stem}-idx{axes}-ubyte.gz, nor that file unpacked.")
    path = paths[0]
    try:
        data = (
            gzip.decompress(path.read_bytes())
            if path.suffix.lower() == ".gz"
            else path.read_bytes()
        )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} can't be unpacked: {error}") from None
    header = 4 + 4 * axes
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, header, 4)]
    if data[:4] != bytes([0, 0, 8, axes]) or len(data) != header + math.prod(shape):
        raise ValueError(f"{path} is not a whole idx file of bytes with {axes} axes.")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
