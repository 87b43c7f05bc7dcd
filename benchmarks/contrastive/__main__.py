"""Measures the contrastive loss. The traffic part needs root and iproute2."""

import argparse

import paddle

from benchmarks import figures, timing
from benchmarks.contrastive import one_rank, wire
from paddle_ext import _ops

BATCHES = [2**power for power in range(11, 17)]


def growth() -> None:
    results: dict[str, dict[int, tuple[float, float]]] = {name: {} for name in one_rank.CONTENDERS}
    for batch in BATCHES:
        for name, (*_, largest) in one_rank.CONTENDERS.items():
            if batch <= largest:
                size, seconds = results[name][batch] = one_rank.measure(name, batch)
                print(f"B={batch:<6} {name:28}{size / 1e6:8,.0f} MB {seconds:7.2f} s", flush=True)
    with figures.panels("contrastive", 2) as panels:
        for index, (label, unit) in enumerate((("peak memory, MB", 1e6), ("seconds", 1))):
            for name, rows in results.items():
                values = [row[index] / unit for row in rows.values()]
                panels[index].loglog(
                    list(rows), values, "o--" if "Torch" in name else "o-", label=name
                )
            panels[index].set_xticks(BATCHES, map("{:,}".format, BATCHES))
            panels[index].set_xticks([], minor=True)
            panels[index].set(xlabel=f"pairs in all, with {one_rank.PAIRS:,} a rank", ylabel=label)
        panels[1].legend(fontsize="small")


def tile() -> None:
    image, text = map(paddle.to_tensor, one_rank.features(0))
    logits = paddle.matmul(image * one_rank.SCALE, text, transpose_y=True)
    weights, sums = logits.clone(), paddle.zeros([one_rank.PAIRS], "float64")
    totals, other_sums = paddle.logsumexp(logits, 1), sums.clone()
    steps: dict[str, timing.Step] = {
        "one matrix product": lambda: paddle.matmul(image, text, transpose_y=True),
        "fold_tile_": lambda: _ops.fold_tile_(
            logits=logits, row_totals=sums, column_totals=other_sums, diagonal=0
        ),
        "fold from Paddle's ops": lambda: [paddle.logsumexp(logits, axis) for axis in (0, 1)],
        "weigh_tile_": lambda: _ops.weigh_tile_(
            logits=weights, row_totals=totals, column_totals=totals, diagonal=0
        ),
        "weigh from Paddle's ops": lambda: (
            (logits - totals[:, None]).exp_().add_((logits - totals).exp_())
        ),
    }
    print(f"\nOne tile of {one_rank.PAIRS} × {one_rank.PAIRS}:")
    for name, took in timing.medians(steps, 1).items():
        print(f"  {name:26}{took:7.1f} ms")


def main() -> None:
    parts = {"growth": growth, "tile": tile, "traffic": wire.report}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().only
    for name in parts:
        if name in chosen:
            parts[name]()


if __name__ == "__main__":
    main()
