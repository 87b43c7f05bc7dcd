"""Held-out losses, with paired seeds."""

from typing import Any

import numpy as np

from benchmarks import fleet_on_cpu, muon_stand_in, ranks
from benchmarks.convergence import pretrained, training
from benchmarks.convergence.report import interval
from benchmarks.convergence.tasks import IN_BFLOAT16, TASKS
from benchmarks.convergence.training import UNTRAINED, Run

FROM_SCRATCH = {"words": 3, "constant": 3, "llama_0.001": 4}
SEEDS = FROM_SCRATCH | dict.fromkeys(IN_BFLOAT16, 2)
_RECIPE_SEEDS = 8


def _losses(pool: ranks.Ranks, task: str, method: str, seeds: int) -> np.ndarray:
    runs = (Run(task, method, pool.size, seed) for seed in range(seeds))
    by_run = (pool.run(training.train, run, timeout=3600) for run in runs)
    return np.array([sum(part["loss"] for part in parts) for parts in by_run])


def show_from_scratch() -> None:
    # Beyond rounding, a dense job's result does not depend on the number of ranks.
    dense = {}
    for size in (2, 4, 8):
        with ranks.start(size) as pool:
            pool.run(fleet_on_cpu.shard_over_all)
            for task in FROM_SCRATCH:
                if task not in dense:
                    dense[task] = _losses(pool, task, "dense", SEEDS[task])
                gaps = 100 * (_losses(pool, task, "1bit", SEEDS[task]) / dense[task] - 1)
                title, mean = TASKS[task].title, dense[task].mean()
                print(f"{title}, {size} ranks: dense {mean:.3f}, {interval(gaps)}%")


def _with_muon(run: Run) -> dict[str, Any]:
    with muon_stand_in.installed():
        return training.train(run)


def _show_gap(title: str, pool: ranks.Ranks, task: str, train: Any = training.train) -> None:
    dense, own = (
        [
            training.joined(pool.run(train, Run(task, way, pool.size, seed), timeout=3600))["loss"]
            for seed in range(_RECIPE_SEEDS)
        ]
        for way in ("dense", "1bit")
    )
    gaps = 100 * (np.array(own) / dense - 1)
    print(f"{title}: dense {np.mean(dense):.3f}, {interval(gaps)}%, each {gaps.round(2)}")


def show_experts(task: str) -> None:
    with ranks.start(4) as pool:
        pool.run(fleet_on_cpu.shard_with_experts, 2)
        _show_gap(f"{TASKS[task].title}, 4 ranks with ep_degree=2", pool, task)
    with ranks.start(2) as pool:
        pool.run(training.join)
        _show_gap(f"{TASKS[task].title}, 2 ranks under DataParallel", pool, task)


def show_experts_on_words() -> None:
    show_experts("experts_on_words")


def show_experts_on_bytes() -> None:
    show_experts("experts_on_bytes")


def show_muon() -> None:
    with ranks.start(2) as pool:
        pool.run(fleet_on_cpu.shard_over_all)
        _show_gap("Muon, sharded over 2 ranks", pool, "muon", _with_muon)


def show_fine_tuned() -> None:
    with pretrained.found_beforehand(), ranks.start(2) as pool:
        pool.run(fleet_on_cpu.shard_over_all)
        (start,) = _losses(pool, next(iter(IN_BFLOAT16)), UNTRAINED, 1)
        for task in IN_BFLOAT16:
            dense, own = (_losses(pool, task, way, SEEDS[task]) for way in ("dense", "1bit"))
            kept = (100 * (start - own) / (start - dense)).round(1)
            print(f"{TASKS[task].title}: {start:.3f} to {dense.mean():.3f}, and {kept}% of that")
