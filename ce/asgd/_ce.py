"""ASGD trains an MLP on the digits, with shuffled batches tied to their slots."""

import os
import sys

sys.path.append(os.environ["ceroot"])
from kpi import AccKpi, CostKpi, DurationKpi

# Only what does not depend on the machine is gated.
tracking_kpis = [
    CostKpi("train_cost", 0.02, 0, actived=True),
    AccKpi("test_acc", 0.01, 0, actived=True),
    CostKpi("ops_per_step", 0.001, 0, actived=True),
    DurationKpi("step_time", 0.2, unit_repr="ms"),
    CostKpi("peak_memory", 0.1, 0, unit_repr="MiB"),
]
