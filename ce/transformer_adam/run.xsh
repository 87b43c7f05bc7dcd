#!/bin/bash
set -euo pipefail
python job.py | python _ce.py
