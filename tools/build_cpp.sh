#!/usr/bin/env bash
# Builds the C++ library, tests, examples and benchmarks against the torch in .venv/ (or $VENV).
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
build=build/cpp-$(basename "$venv")

export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSIMPLE_TRACE_TESTS=ON \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" \
  -DCMAKE_PREFIX_PATH="$(folder_holding_torch "$venv/bin/python")/torch/share/cmake"
cmake --build "$build" --parallel "$(nproc)" "$@"
