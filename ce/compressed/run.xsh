#!/bin/bash
set -euo pipefail
export GLOO_SOCKET_IFNAME=lo PADDLE_DISTRI_BACKEND=gloo
# The baselines are the CPU's. The launcher wants a GPU for each rank, so it gets two that are none.
export CUDA_VISIBLE_DEVICES=-1,-1
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
python -m paddle.distributed.launch --nproc_per_node 2 --host 127.0.0.1 --enable_gpu_log False \
  --log_dir "$logs" job.py
python ../persist.py < "$logs/workerlog.0"
