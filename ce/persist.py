"""Writes the records on stdin to the files that a CE server reads. It runs in a task's folder."""

import runpy
import sys

records = [line.split() for line in sys.stdin if line.startswith("kpis\t")]
for kpi in runpy.run_path("_ce.py")["tracking_kpis"]:
    for _, name, value in records:
        if name == kpi.name:
            kpi.add_record(float(value))
            kpi.persist()
