"""Each method against the dense run of the same seed, in tables and plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from benchmarks import figures
from benchmarks.convergence import studies
from benchmarks.convergence.studies import Study
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import REPLAYED, Run

LABELS = {
    "1bit": "`compress`, 1 bit",
    REPLAYED: "`compress`, 1 bit, replayed",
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
    """Against an all-reduce in float32, and one in 16 bits."""
    saving = min(results[study.runs()[0]]["saving"] for study in pooled)
    return f"{saving:.1f}× ({saving / 2:.1f}×)"


def _print(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def show_by_ranks(results: Results) -> None:
    print()
    _print("job", "bits", "seeds", "dense", *(f"{n} ranks" for n in studies.RANKS), "all", "saving")
    print("|---" + "|--:" * (5 + len(studies.RANKS)) + "|")
    for row in studies.BY_RANKS:
        seeds = sum(len(study.seeds) for study in row)
        gaps = [_gap(results, [study]) for study in row] + [""] * (len(studies.RANKS) - len(row))
        head = TASKS[row[0].task].title, row[0].method[0], seeds, _dense(results, row)
        _print(*head, *gaps, _gap(results, row), _saving(results, row))


def show_other_methods(results: Results) -> None:
    print("\n| job | method | dense | against dense | saving |\n|---|---|--:|--:|--:|")
    for study in studies.OTHER_METHODS:
        cells = (cell(results, [study]) for cell in (_dense, _gap, _saving))
        _print(TASKS[study.task].title, LABELS[study.method], *cells)


def show_long(results: Results) -> None:
    task, runs = TASKS[studies.LONG.task], (studies.LONG.dense_runs(), studies.LONG.runs())
    dense, own = (np.array(results[run]["timeline"]["losses"][1:]) for (run,) in runs)
    steps, gaps = np.linspace(0, task.steps, len(own) + 1)[1:], 100 * (own / dense - 1)
    print(f"\n{task.title}: {dense[-1]:.4f} dense, and {own[-1]:.4f} compressed.")
    print(f"The saving is {_saving(results, [studies.LONG])}, and the gaps are {gaps.round(2)}%.")
    with figures.panels("long_run", 2) as (losses, gap):
        losses.plot(steps, own, label=f"1 bit, {studies.LONG.ranks} ranks")
        losses.plot(steps, dense, "k--", label="dense")
        losses.set(title=task.title, xlabel="step", ylabel="held-out loss")
        losses.legend(fontsize="small")
        gap.plot(steps, gaps, "o-", markersize=3)
        gap.axhline(0, color="k", linestyle="--")
        gap.set(title="The gap to dense", xlabel="step", ylabel="% of the held-out loss")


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
    print("\n| rate | dense | 1 bit | PowerSGD |\n|--:|--:|--:|--:|")
    for task, row in studies.BY_RATE.items():
        gaps = (_gap(results, [study]) for study in row)
        _print(TASKS[task].peak_rate, _dense(results, row), *gaps)
    _print("saving", "", *(_saving(results, [study]) for study in row))
