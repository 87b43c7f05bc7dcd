"""Which runs are made. A task whose seeds scatter more gets more of them."""

from typing import NamedTuple

from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import Run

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


_SEEDS = {
    ("words", "1bit"): 5,
    ("tied", "1bit"): 5,
    ("llama300", "1bit"): 7,
    ("llama100", "1bit"): 5,
    ("words_quarter", "1bit"): 3,
    ("tied_quarter", "1bit"): 3,
    ("llama300_quarter", "1bit"): 3,
    ("llama100_quarter", "1bit"): 3,
    ("lamb", "4bit"): 5,
    ("rmsprop", "4bit"): 5,
}
BY_RANKS = {
    (task, method): [Study(task, method, ranks, range(seeds)) for ranks in RANKS]
    for (task, method), seeds in _SEEDS.items()
}
# Each number of ranks needs dense runs of its own here, so each may as well have its own seeds.
BY_RANKS["resnet", "1bit"] = [Study("resnet", "1bit", n, range(3 * n, 3 * n + 3)) for n in RANKS]
OTHER_METHODS = [
    Study("llama300", method, 4, range(3))
    for method in ("1bit", "2bit", "sharded", "sign", "onebit_adam", "local_moments")
] + [Study("vit_skewed", method, 4, range(3)) for method in ("1bit", "local_moments")]


def runs() -> list[Run]:
    studies = [study for row in BY_RANKS.values() for study in row] + OTHER_METHODS
    return list(
        dict.fromkeys(run for study in studies for run in study.dense_runs() + study.runs())
    )
