#!/usr/bin/env bash
# Sets everything up and traces one training step of a script that knows nothing of the tracer.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
SIMPLE_TRACE=${SIMPLE_TRACE:-norms,depth=2,skip=views} "${VENV:-.venv}/bin/python" examples/train_step.py
