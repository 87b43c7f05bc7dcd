#!/bin/bash
set -euo pipefail
# The baselines are the CPU's.
export CUDA_VISIBLE_DEVICES=-1
python job.py | python ../persist.py
