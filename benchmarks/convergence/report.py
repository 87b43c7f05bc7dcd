"""Each method against the dense run of the same seed: tables, and learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from benchmarks import figures
from benchmarks.convergence import studies
from benchmarks.convergence.studies import Study
from benchmarks.convergence.tasks import ADAMW_TASKS, RATES, TASKS
from benchmarks.convergence.training import CURVE_POINTS, Run

LABELS = {
    "1bit": "`compress`, 1 bit",
    "2bit": "`compress`, 2 bits",
    "sharded": "`BinaryAdamW(shard_moments=True)`",
    "sign": "signs with error feedback",
    "onebit_adam": "1-bit Adam",
    "local_moments": "local moments, uncompressed",
}

_SEEDS_FOR_AN_INTERVAL = 3

Results = dict[Run, dict[str, Any]]


def _values(results: Results, runs: list[Run], key: str) -> Any:
    return np.array([results[run][key] for run in runs])


def _gap(results: Results, pooled: Sequence[Study]) -> str:
    """In percent of the dense loss, or points of accuracy, with a 95% t interval over the seeds."""
    metric, by_seed = TASKS[pooled[0].task].metric, dict[int, list[float]]()
    for study in pooled:
        own, dense = (_values(results, runs, metric) for runs in (study.runs(), study.dense_runs()))
        gaps = own - dense if metric == "accuracy" else 100 * (own / dense - 1)
        for seed, gap in zip(study.seeds, gaps, strict=True):
            by_seed.setdefault(seed, []).append(gap)
    # Runs that share a seed share their dense run, so they count as one.
    return interval([np.mean(gaps) for gaps in by_seed.values()])


def interval(means: Any) -> str:
    if len(means) < _SEEDS_FOR_AN_INTERVAL:
        return f"{np.mean(means):+.2f}".replace("-", "−")
    margin = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    return f"{np.mean(means):+.2f} ± {margin:.2f}".replace("-", "−")


def _dense(results: Results, pooled: Sequence[Study]) -> str:
    metric = TASKS[pooled[0].task].metric
    mean = _values(results, [run for study in pooled for run in study.dense_runs()], metric).mean()
    return f"{mean:.2f}%" if metric == "accuracy" else f"{mean:.3f}"


def _saving(results: Results, pooled: Sequence[Study]) -> str:
    return f"{min(results[study.runs()[0]]['saving'] for study in pooled):.1f}×"


def _print(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def show_from_scratch(results: Results) -> None:
    sizes = [f"{ranks} ranks" for ranks in studies.RANKS]
    _print("job", "bits", "seeds", "dense", *sizes, "all three", "saving")
    print("|---" + "|--:" * 8 + "|")
    for task, row in studies.BY_RANKS.items():
        gaps = [_gap(results, pooled) for pooled in (*([study] for study in row), row)]
        head = (
            TASKS[task].title,
            row[0].method[0],
            len({s for study in row for s in study.seeds}),
            _dense(results, row),
        )
        _print(*head, *gaps, _saving(results, row))
    print("\n| job | method | dense | against dense | saving |\n|---|---|--:|--:|--:|")
    for study in studies.OTHER_METHODS:
        cells = (cell(results, [study]) for cell in (_dense, _gap, _saving))
        _print(TASKS[study.task].title, LABELS[study.method], *cells)
    _draw(results)


def _draw(results: Results) -> None:
    with figures.panels("convergence", len(ADAMW_TASKS), columns=2) as panels:
        for panel, (name, task) in zip(panels, ADAMW_TASKS.items(), strict=True):
            steps = (np.arange(CURVE_POINTS) + 0.5) * task.steps / CURVE_POINTS
            row = studies.BY_RANKS[name]
            for study in row:
                curve = _values(results, study.runs(), "curve").mean(axis=0)
                panel.plot(steps, curve, label=f"1 bit, {study.ranks} ranks", linewidth=1.2)
            dense = _values(results, row[0].dense_runs(), "curve").mean(axis=0)
            panel.plot(steps, dense, "k--", label="dense", linewidth=1.2)
            panel.set_ylim(0.97 * dense.min(), 1.05 * dense[CURVE_POINTS // 10])
            panel.set(title=task.title, xlabel="step", ylabel="training loss")
            panel.legend(fontsize="small")


def show_fine_tuned(results: Results) -> None:
    _show_gains(results, studies.BEFORE_FINE_TUNING, studies.FINE_TUNED)


def show_lora(results: Results) -> None:
    _show_gains(results, studies.BEFORE_LORA, [studies.LORA])


def show_resuming(results: Results) -> None:
    print("\n| job | seeds | uninterrupted | resumed, % above that |\n|---|--:|--:|--:|")
    for study in studies.RESUMING:
        resumed, whole = (
            _values(results, one.runs(), "loss") for one in (study, study._replace(method="1bit"))
        )
        gaps = interval(100 * (resumed / whole - 1))
        _print(TASKS[study.task].title, len(study.seeds), f"{whole.mean():.3f}", gaps)


def _show_gains(results: Results, before: Run, pooled: Sequence[Study]) -> None:
    start = results[before]["loss"]
    print(f"\nBefore fine-tuning, the held-out loss is {start:.3f}.\n")
    print(
        "| job | dense | compressed | % of dense's gain | each seed | saving |\n|---"
        + "|--:" * 5
        + "|"
    )
    for study in pooled:
        own, dense = (_values(results, runs, "loss") for runs in (study.runs(), study.dense_runs()))
        kept = 100 * (start - own) / (start - dense)
        losses, each = (
            (f"{x.mean():.3f}" for x in (dense, own)),
            ", ".join(f"{x:.1f}" for x in kept),
        )
        _print(
            TASKS[study.task].title, *losses, interval(kept)[1:], each, _saving(results, [study])
        )


def show_resnet(results: Results) -> None:
    print("\n| job | dense | points against dense | saving |\n|---|--:|--:|--:|")
    cells = (cell(results, [studies.PRETRAINED_RESNET]) for cell in (_dense, _gap, _saving))
    _print(TASKS[studies.PRETRAINED_RESNET.task].title, *cells)


def show_rates(results: Results) -> None:
    labels = [
        f"1 bit, {n} ranks" if method == "1bit" else "PowerSGD" for method, n in studies.SWEPT
    ]
    rows, rates = list(studies.BY_RATE.values()), [task.peak_rate for task in RATES.values()]
    print(f"\n| rate | dense | {' | '.join(labels)} |\n" + "|--:" * (2 + len(labels)) + "|")
    for rate, row in zip(rates, rows, strict=True):
        _print(rate, _dense(results, row), *(_gap(results, [study]) for study in row))
    _print("saving", "", *(_saving(results, [study]) for study in rows[0]))
    with figures.panels("rates") as (axes,):
        for label, column in zip(labels, zip(*rows, strict=True), strict=True):
            losses = [_values(results, study.runs(), "loss").mean() for study in column]
            axes.semilogx(rates, losses, "o-", label=label, markersize=3)
        dense = [_values(results, row[0].dense_runs(), "loss").mean() for row in rows]
        axes.semilogx(rates, dense, "ko--", label="dense", markersize=3)
        axes.set(title="Llama, 300 steps of 8", xlabel="peak rate", ylabel="held-out loss")
        axes.set_xticks(rates, map(str, rates))
        axes.minorticks_off()
        axes.legend(fontsize="small")
