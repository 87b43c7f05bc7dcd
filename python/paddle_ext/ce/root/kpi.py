"""The KPI classes that a task imports from `$ceroot`, for running it with no Paddle CE."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np


class GreaterWorseKpi:
    _better = -1

    def __init__(
        self,
        name: str,
        diff_thre: float,
        skip_head: int = 2,
        actived: bool = False,
        unit_repr: str | None = None,
        desc: str | None = None,
    ) -> None:
        self.name, self.diff_thre, self.skip_head = name, diff_thre, skip_head
        self.actived, self.unit_repr, self.desc = actived, unit_repr, desc
        self.out_file = f"{name}_factor.txt"
        self.his_file = f"latest_kpis/{self.out_file}"
        self.records: list[Any] = []

    def add_record(self, rcd: Any) -> None:
        self.records.append(rcd)

    def persist(self) -> None:
        lines = (json.dumps(np.atleast_1d(record).tolist()) for record in self.records)
        Path(self.out_file).write_text("\n".join(lines))

    @classmethod
    def compare_with(cls, cur: Any, other: Any) -> float:
        """The relative gain of `cur`: negative where it is worse."""
        return cls._better * (np.mean(cur) - np.mean(other)) / np.mean(other)


class LessWorseKpi(GreaterWorseKpi):
    _better = 1


CostKpi = DurationKpi = GreaterWorseKpi
AccKpi = LessWorseKpi
