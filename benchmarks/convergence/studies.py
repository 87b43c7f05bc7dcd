"""Which runs are made. A task whose seeds scatter more gets more of them."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from benchmarks.convergence.tasks import FINE_TUNING, RATES, TASKS
from benchmarks.convergence.training import REPLAYED, RESUMED, UNTRAINED, Run

RANKS, _MOST_REAL_RANKS = (2, 4, 8, 16, 32), 4


class Study(NamedTuple):
    task: str
    method: str
    ranks: int
    seeds: range

    def runs(self) -> list[Run]:
        return [Run(self.task, self.method, self.ranks, seed) for seed in self.seeds]

    def dense_runs(self) -> list[Run]:
        task = TASKS[self.task]
        ranks = self.ranks if task.depends_on_ranks or task.evaluated_every else 1
        return self._replace(method="dense", ranks=ranks).runs()


def _own_seeds(task: str, method: str, count: int, sizes: Iterable[int] = RANKS[:3]) -> list[Study]:
    """The cheapest way to one interval over all numbers of ranks."""
    return [
        Study(
            task,
            method if n <= _MOST_REAL_RANKS else REPLAYED,
            n,
            range(i * count, (i + 1) * count),
        )
        for i, n in enumerate(sizes)
    ]


BY_RANKS = [
    _own_seeds("words", "1bit", 3, RANKS),
    _own_seeds("tied", "1bit", 1),
    _own_seeds("llama_0.002", "1bit", 5),
    _own_seeds("short", "1bit", 1),
    _own_seeds("lamb", "4bit", 2, RANKS[:2]),
    _own_seeds("rmsprop", "4bit", 2, RANKS[:2]),
    _own_seeds("resnet", "1bit", 2, RANKS[:2]),
]
LONG = Study("long", "1bit", 2, range(1))
OTHER_METHODS = [
    Study("llama_0.001", method, 2 if method in ("2bit", "sharded") else 4, range(3))
    for method in (REPLAYED, "2bit", "sharded", "sign", "onebit_adam")
] + [Study("vit_skewed", method, 4, range(3)) for method in ("1bit", "local_moments")]
FINE_TUNED = [Study(task, "1bit", 2, range(n)) for task, n in zip(FINE_TUNING, (2, 3), strict=True)]
BEFORE_FINE_TUNING = Run(FINE_TUNED[0].task, UNTRAINED, 2, 0)
LORA = Study("lora", "1bit", 2, range(4))
BEFORE_LORA = Run(LORA.task, UNTRAINED, 2, 0)
RESUMING = [Study("llama_0.001", RESUMED, 2, range(12)), Study("words", RESUMED, 2, range(4))]
PRETRAINED_RESNET = Study("resnet18", "1bit", 2, range(4))
# PowerSGD is linear, so like a dense job it gives the same result at any number of ranks.
BY_RATE = {
    task: [Study(task, REPLAYED, 4, range(3)), Study(task, "powersgd", 2, range(3))]
    for task in RATES
}


def runs_of(studies: Iterable[Study]) -> list[Run]:
    return list(
        dict.fromkeys(run for study in studies for run in study.dense_runs() + study.runs())
    )


BY_RANKS_RUNS = runs_of(chain(*BY_RANKS))
OTHER_METHODS_RUNS = runs_of(OTHER_METHODS)
LONG_RUNS = runs_of([LONG])
FINE_TUNED_RUNS = [BEFORE_FINE_TUNING, *runs_of(FINE_TUNED)]
LORA_RUNS = [BEFORE_LORA, *runs_of([LORA])]
RESUMING_RUNS = [
    run._replace(method=method)
    for study in RESUMING
    for run in study.runs()
    for method in ("1bit", RESUMED)
]
RESNET_RUNS = runs_of([PRETRAINED_RESNET])
RATE_RUNS = runs_of(chain(*BY_RATE.values()))
