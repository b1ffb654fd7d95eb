#!/usr/bin/env bash
# Sets everything up and measures the diff by mutation. Arguments go to tools/mutation/mutate.py.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh transformers >&2
"${VENV:-.venv}/bin/python" tools/mutation/mutate.py "$@"
