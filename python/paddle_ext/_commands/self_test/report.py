"""Runs the checks that this machine allows, and sums them up for a bug report."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import paddle
import paddle.distributed as dist

from paddle_ext._commands.self_test import exchange, kernels
from paddle_ext._commands.self_test.replay import Check
from paddle_ext.distributed._comm.groups import open_channel
from paddle_ext.distributed._comm.watchdog import name_ranks

_WRONG = "wrong values"


@dataclass
class Report:
    # Is given each check's outcome and name, as soon as they are known.
    show: Callable[[str, str], None]
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    def run(self, checks: Iterable[Check], are_collective: bool) -> None:
        for name, check in checks:
            if isinstance(check, str):
                self.not_checked.append(f"{name}: {check}")
                continue
            fault = _fault_of(check)
            # After an error here, the other ranks may still be inside the check.
            is_lost = are_collective and fault not in (None, _WRONG)
            faults = {dist.get_rank(): fault} if is_lost else _of_all_ranks(fault)
            ranks = [rank for rank, theirs in faults.items() if theirs]
            self.show("FAILED" if ranks else "ok", name)
            self.passed += not ranks
            if ranks:
                self.failed.append(f"{name}, on {name_ranks(ranks)}: {faults[ranks[0]]}")
            if is_lost:
                self.not_checked.append("the rest of the exchange: the ranks are out of step")
                return


def _fault_of(check: Callable[[], bool]) -> str | None:
    try:
        return None if check() else _WRONG
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _of_all_ranks(fault: str | None) -> dict[int, str | None]:
    if dist.get_world_size() == 1:
        return {0: fault}
    return dict(enumerate(open_channel(dist.get_group(0)).gather_json(fault)))


def run(show: Callable[[str, str], None]) -> Report:
    """Collective, under the launcher."""
    report, is_alone = Report(show), dist.get_world_size() == 1
    if not is_alone:
        # First, since it chooses this rank's device.
        dist.init_parallel_env()
    device = paddle.get_device()
    no_gpu = [("the GPU kernels", "Paddle is on no GPU")]
    report.run(kernels.checks(device) if device.startswith("gpu") else no_gpu, False)
    no_ranks = [("the exchange", "it needs python -m paddle.distributed.launch")]
    report.run(no_ranks if is_alone else exchange.checks(), True)
    return report
