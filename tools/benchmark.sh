#!/usr/bin/env bash
# Sets everything up and prints the figures of docs/performance.md, as JSON.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

tools/setup.sh >&2
tools/install_packages.sh time
tools/build_cpp.sh >&2
"build/cpp-$(basename "$venv")/benchmarks/values_benchmark"
"$venv/bin/python" benchmarks/overhead.py
"$venv/bin/python" benchmarks/reading.py
"$venv/bin/python" benchmarks/memory.py --text --ops 2000000
"$venv/bin/python" benchmarks/memory.py --ops 100000000
