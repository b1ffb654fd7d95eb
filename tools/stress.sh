#!/usr/bin/env bash
# Sets everything up and runs the stress trials. Arguments go to tools/stress.py.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh >&2
"${VENV:-.venv}/bin/python" tools/stress.py "$@"
