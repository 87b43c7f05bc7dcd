"""One rank's images against all texts: a strip of logits that exists only a tile at a time."""

from __future__ import annotations

import math

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import views
from paddle_ext._paddle.modes import Tensor

# 16 MB of float32 on a CPU. A GPU needs more work in a tile to hide the cost of launching.
_CPU_TILE, _GPU_TILE = 2048, 4096

# Where a run of rows begins and ends.
Cut = tuple[int, int]


class Strip:
    """It covers the negatives alone: each pair's own logit is left out."""

    def __init__(self, image: Tensor, scale: float, texts: Tensor, first_pair: int) -> None:
        self._image, self._scaled, self._texts = image, image * scale, texts
        self._first_pair = first_pair
        side = _CPU_TILE if image.place.is_cpu_place() else _GPU_TILE
        self._rows, self._columns = _cuts(image.shape[0], side), _cuts(texts.shape[0], side)
        self._latest: tuple[Cut, Cut, Tensor] | None = None

    def totals(self) -> tuple[Tensor, Tensor]:
        """The log-sum-exp of each row and of each column, in float64."""
        of_rows, of_columns = (
            paddle.full([x.shape[0]], -math.inf, "float64") for x in (self._image, self._texts)
        )
        for columns in self._columns:
            text = views.rows(self._texts, *columns).astype(self._image.dtype)
            for rows in self._rows:
                _ops.fold_tile_(**self._tile(rows, columns, text, of_rows, of_columns))
        return of_rows, of_columns

    def weighted_sums(
        self, of_rows: Tensor, of_columns: Tensor, *, for_images: bool, text_boost: float | None
    ) -> Tensor:
        """Returns each image's sum of texts, weighted by their probabilities under these totals.

        With a `text_boost`, each text is overwritten by that multiple of its sum of images.
        """
        of_rows, of_columns = (x.astype(self._image.dtype) for x in (of_rows, of_columns))
        by_image = paddle.zeros_like(self._image)
        # Backwards, to start with the tile that is still there.
        for columns in reversed(self._columns):
            stored = views.rows(self._texts, *columns)
            text = stored.astype(self._image.dtype)
            by_text = paddle.zeros_like(text)
            for rows in reversed(self._rows):
                (weights,) = _ops.weigh_tile_(
                    **self._tile(rows, columns, text, of_rows, of_columns)
                )
                if for_images:
                    views.rows(by_image, *rows).add_(paddle.matmul(weights, text))
                if text_boost:
                    by_text.add_(paddle.matmul(weights, views.rows(self._image, *rows), True))
            if text_boost:
                by_text = fit_for(by_text.scale_(text_boost), stored)
                paddle.assign(by_text.astype(stored.dtype), stored)
        return by_image

    def _tile(
        self, rows: Cut, columns: Cut, text: Tensor, of_rows: Tensor, of_columns: Tensor
    ) -> dict[str, Tensor]:
        if self._latest is None or self._latest[:2] != (rows, columns):
            logits = paddle.matmul(views.rows(self._scaled, *rows), text, transpose_y=True)
            self._latest = rows, columns, logits
        return {
            "logits": self._latest[2],
            "row_totals": views.rows(of_rows, *rows),
            "column_totals": views.rows(of_columns, *columns),
            "diagonal": self._first_pair + rows[0] - columns[0],
        }


def fit_for(x: Tensor, target: Tensor) -> Tensor:
    """Zeroes values near 1e-25, which Paddle 3.3's CPU cast to float16 makes as large as 1e-4."""
    return paddle.nn.functional.hardshrink(x, 1e-15) if target.dtype == paddle.float16 else x


def _cuts(size: int, longest: int) -> list[Cut]:
    return [(start, min(start + longest, size)) for start in range(0, size, longest)]
