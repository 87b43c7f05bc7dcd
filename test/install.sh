#!/usr/bin/env bash
# Installs the last commit, then the wheel in dist/, and runs the demo from outside the checkout.
set -euo pipefail
checkout=$PWD
wheel=$(ls "$checkout"/dist/*.whl)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
# Older pips refuse a git URL that names no host.
for source in "git+file://localhost$checkout" "file://$wheel"; do
  "${PYTHON:-python3}" -m venv --clear env
  env/bin/pip install --quiet "paddle-ext[cpu,demo] @ $source"
  env/bin/paddle-ext doctor
  env/bin/paddle-ext train --epochs 2
  env/bin/python -m paddle_ext.examples.two_towers
done
