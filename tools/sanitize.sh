#!/usr/bin/env bash
# Runs the torch-free C++ tests under the address, undefined-behaviour and thread sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."

export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
for sanitizers in address,undefined thread; do
  build=build/sanitize-${sanitizers%,*}
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSIMPLE_TRACE_TESTS=ON \
    -DSIMPLE_TRACE_WITH_TORCH=OFF -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" \
    -DCMAKE_CXX_FLAGS="-g1 -fsanitize=$sanitizers -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
  cmake --build "$build" --parallel "$(nproc)" --target core_tests
  # Sanitizer runtimes before GCC 14 cannot start under the widest address randomisation.
  setarch "$(uname -m)" --addr-no-randomize "$build/tests/cpp/core_tests"
done
