"""A job that is sharded over all its ranks, against the dense sharded job."""

import argparse
import os

from benchmarks.convergence.training import FASTER
from benchmarks.sharded import accuracy, costs

PARTS = {
    "bytes": costs.show_bytes,
    "memory": costs.show_memory,
    "time": costs.show_time,
    "from-scratch": accuracy.show_from_scratch,
    "experts-on-words": accuracy.show_experts_on_words,
    "experts-on-bytes": accuracy.show_experts_on_bytes,
    "muon": accuracy.show_muon,
    "fine-tuned": accuracy.show_fine_tuned,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
for name in parser.parse_args().only:
    if PARTS[name].__module__ == accuracy.__name__:
        os.environ.update(FASTER | os.environ)
    PARTS[name]()
