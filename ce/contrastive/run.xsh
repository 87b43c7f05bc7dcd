#!/bin/bash
set -euo pipefail
export GLOO_SOCKET_IFNAME=lo PADDLE_DISTRI_BACKEND=gloo
unset CUDA_VISIBLE_DEVICES
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
python -m paddle.distributed.launch --nproc_per_node 2 --host 127.0.0.1 --log_dir "$logs" job.py
python _ce.py < "$logs/workerlog.0"
