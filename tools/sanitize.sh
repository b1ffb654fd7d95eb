#!/usr/bin/env bash
# Runs the torch-free C++ tests under the address, undefined-behaviour and thread sanitizers.
# With --torch, it runs the code that includes torch's headers under the first two instead.
# Usage: tools/sanitize.sh [--torch [pytest arguments]]
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

# Takes the sanitizers and more arguments for CMake, and sets `build`.
configure() {
  build=build/sanitize-${1%,*}
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSIMPLE_TRACE_TESTS=ON \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" \
    -DCMAKE_CXX_FLAGS="-g1 -fsanitize=$1 -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS" "${@:2}"
}

# Sanitizer runtimes before GCC 14 cannot start under the widest address randomisation.
run() { setarch "$(uname -m)" --addr-no-randomize "$@"; }

test_core() {
  configure "$1" -DSIMPLE_TRACE_WITH_TORCH=OFF &&
    cmake --build "$build" --parallel "$(nproc)" --target core_tests &&
    run timeout --foreground 300 "$build/tests/cpp/core_tests"
}
addresses() { test_core address,undefined; }
threads() { test_core thread; }

if [ "${1:-}" != --torch ]; then
  side_by_side addresses threads
  exit
fi

tools/setup.sh pytest pytest-timeout
configure address,undefined -DSIMPLE_TRACE_WITH_TORCH=ON \
  -DCMAKE_PREFIX_PATH="$(folder_holding_torch "$venv/bin/python")/torch/share/cmake"
cmake --build "$build" --parallel "$(nproc)" \
  --target torch_tests libtorch_program training late_device
run timeout --foreground 300 "$build/tests/cpp/torch_tests"

# The package compiles the target simple_trace for itself. Its compiler here copies the sanitized one.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export XDG_CACHE_HOME=$scratch
printf '#!/bin/sh\nfor last; do :; done; cp "%s" "$last"\n' \
  "$(find "$PWD/$build" -name libsimple_trace.so)" >"$scratch/c++"
chmod +x "$scratch/c++"
CXX=$scratch/c++ "$venv/bin/python" -m torch_simple_trace build >/dev/null

# Python itself is not sanitized, so ASan must be loaded first, and with it the C++ library, whose
# exceptions it intercepts. The package then finds the sanitized core in place of its own.
runtimes="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
core=$(find "$PWD/$build" -name libsimple_trace_core.so -printf %h)

# Python never frees much of its memory, and some tests crash on purpose. Reports go to files,
# because a test may expect its program to fail.
options=detect_leaks=0:handle_segv=0:handle_sigbus=0:log_path=$scratch/report
files="cpp_programs capture devices names threads transforms where values touched dumps"
# One test measures the process's peak memory, to which ASan adds its own.
tests="(test_${files// /.py or test_}.py) and not test_copies_stay_within_the_budget"
# Another forks just as threads end, and the child may inherit the lock of ASan's own allocator.
tests+=" and not test_indexes_do_not_depend_on_when_workers_deliver"
status=0
run env ASAN_OPTIONS="$options" UBSAN_OPTIONS="print_stacktrace=1:log_path=$scratch/report" \
  LD_PRELOAD="$runtimes" LD_LIBRARY_PATH="$core${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
  CPP_BUILD="$build" "$venv/bin/python" -m pytest --disable-plugin-autoload -p timeout --timeout 300 \
  -k "$tests" "${@:2}" || status=$?
if compgen -G "$scratch/report.*" >/dev/null; then
  cat "$scratch"/report.* >&2
  exit 1
fi
exit $status
