"""Which runs are made. A task whose seeds scatter more gets more of them."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from benchmarks.convergence.tasks import FINE_TUNING, RATES, TASKS
from benchmarks.convergence.training import RESUMED, UNTRAINED, Run

RANKS = (2, 3, 4)


class Study(NamedTuple):
    task: str
    method: str
    ranks: int
    seeds: range

    def runs(self) -> list[Run]:
        return [Run(self.task, self.method, self.ranks, seed) for seed in self.seeds]

    def dense_runs(self) -> list[Run]:
        ranks = self.ranks if TASKS[self.task].depends_on_ranks else RANKS[0]
        return self._replace(method="dense", ranks=ranks).runs()


def _same_seeds(task: str, count: int) -> list[Study]:
    return [Study(task, "1bit", ranks, range(count)) for ranks in RANKS]


def _own_seeds(task: str, method: str, count: int) -> list[Study]:
    """The cheapest way to one interval over all numbers of ranks."""
    return [Study(task, method, n, range(i * count, (i + 1) * count)) for i, n in enumerate(RANKS)]


BY_RANKS = {
    row[0].task: row
    for row in (
        _same_seeds("words", 4),
        _same_seeds("tied", 8),
        _same_seeds("llama300", 7),
        _same_seeds("llama100", 8),
        _own_seeds("words_quarter", "1bit", 2),
        _own_seeds("tied_quarter", "1bit", 1),
        _same_seeds("llama300_quarter", 3),
        _same_seeds("llama100_quarter", 3),
        _own_seeds("lamb", "4bit", 12),
        _own_seeds("rmsprop", "4bit", 16),
        _own_seeds("resnet", "1bit", 2),
    )
}
OTHER_METHODS = [
    Study("llama300", method, 4, range(3))
    for method in ("1bit", "2bit", "sharded", "sign", "onebit_adam")
] + [Study("vit_skewed", method, 4, range(3)) for method in ("1bit", "local_moments")]
FINE_TUNED = [Study(task, "1bit", 2, range(3)) for task in FINE_TUNING]
BEFORE_FINE_TUNING = Run(FINE_TUNED[0].task, UNTRAINED, 2, 0)
LORA = Study("lora", "1bit", 2, range(4))
BEFORE_LORA = Run(LORA.task, UNTRAINED, 2, 0)
RESUMING = [Study("llama300", RESUMED, 2, range(12)), Study("words", RESUMED, 2, range(4))]
PRETRAINED_RESNET = Study("resnet18", "1bit", 2, range(4))
# PowerSGD is linear, so like a dense job it gives the same result at any number of ranks.
SWEPT = {("1bit", 2): 3, ("1bit", 4): 3, ("1bit", 8): 2, ("powersgd", 2): 3}
BY_RATE = {task: [Study(task, *one, range(n)) for one, n in SWEPT.items()] for task in RATES}


def runs_of(studies: Iterable[Study]) -> list[Run]:
    return list(
        dict.fromkeys(run for study in studies for run in study.dense_runs() + study.runs())
    )


FROM_SCRATCH_RUNS = runs_of([*chain(*BY_RANKS.values()), *OTHER_METHODS])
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
