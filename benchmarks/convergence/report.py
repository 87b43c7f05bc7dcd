"""Each method against the dense run of the same seed: tables, and learning curves."""

from typing import Any

import numpy as np
from scipy import stats

from benchmarks import figures
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import CURVE_POINTS, Run

LABELS = {
    "dense": "dense",
    "binary": "binary",
    "ternary": "ternary",
    "sign": "sign with error feedback",
    "onebit_adam": "1-bit Adam",
    "local_moments": "local moments, uncompressed",
}
_COMPRESSED = ("dense", "binary", "ternary")
STUDIES = {
    ("resnet", "mixed"): _COMPRESSED,
    ("lm", "mixed"): _COMPRESSED,
    ("vit", "mixed"): (*_COMPRESSED, "sign", "onebit_adam", "local_moments"),
    ("vit", "skewed"): ("dense", "binary", "local_moments"),
}

Results = dict[Run, dict[str, Any]]


def _by_seed(results: Results, task: str, shards: str, method: str, key: str) -> Any:
    runs = sorted(run for run in results if run[:3] == (task, shards, method))
    return np.array([results[run][key] for run in runs])


def _row(results: Results, task: str, shards: str, method: str) -> str:
    metric = TASKS[task].metric
    own, dense = (_by_seed(results, task, shards, m, metric) for m in (method, "dense"))
    sent, dense_sent = (_by_seed(results, task, shards, m, "bytes")[0] for m in (method, "dense"))
    gaps = own - dense if metric == "accuracy" else 100 * (own / dense - 1)
    margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    value = f"{own.mean():.2f}%" if metric == "accuracy" else f"{own.mean():.4f}"
    gap = f"{gaps.mean():+.2f} ± {margin:.2f}{'' if metric == 'accuracy' else '%'}"
    cells = LABELS[method], value, "" if method == "dense" else gap, f"{sent / 1e6:,.1f}"
    return f"| {' | '.join(cells)} | {dense_sent / sent:.1f}× |"


def show(results: Results) -> None:
    with figures.panels("convergence", len(STUDIES), columns=2) as panels:
        for panel, ((task, shards), methods) in zip(panels, STUDIES.items(), strict=True):
            title = f"{TASKS[task].title}, {shards} shards"
            print(f"\n| {title} | {TASKS[task].metric} | against dense | MB a rank | saving |")
            print("|---|---|---|---|---|")
            steps = (np.arange(CURVE_POINTS) + 0.5) * TASKS[task].steps / CURVE_POINTS
            for method in methods:
                print(_row(results, task, shards, method))
                curve = _by_seed(results, task, shards, method, "curve").mean(axis=0)
                style = {"color": f"C{list(LABELS).index(method)}", "linewidth": 1.2}
                if method == "dense":
                    style |= {"color": "black", "linestyle": "--", "zorder": 3}
                    panel.set_ylim(0.97 * curve.min(), curve[CURVE_POINTS // 10] * 1.1)
                panel.plot(steps, curve, label=LABELS[method], **style)
            panel.set(title=title, xlabel="step", ylabel="training loss")
            panel.legend(fontsize="small")
