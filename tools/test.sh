#!/usr/bin/env bash
# Sets everything up and runs all tests, or with --quick a few of each feature.
# Usage: tools/test.sh [--quick | --frameworks] [pytest arguments]
# Of the tests in Trainer, Lightning and other frameworks it runs a sample, and with --frameworks
# all of them. With any other argument, those and the tests on the simulated GPU are left out.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE

# Tests are handed out one at a time, so that no worker is left with a queue of slow ones.
pytest=("$venv/bin/python" -m pytest --numprocesses 2 --maxschedchunk 1)
ctest=(ctest --test-dir "build/cpp-$(basename "$venv")" --parallel 2 --output-on-failure)
[ "${1:-}" != --quick ] || set -- -m quick "${@:2}"
[ "${1:-}" != --frameworks ] || set -- tests/python/frameworks "${@:2}"

tools/setup.sh pytest pytest-xdist expecttest hypothesis transformers timm \
  accelerate ipykernel lightning peft duckdb pandas polars pyarrow xxhash
tools/install_packages.sh chromium
tools/build_cpp.sh
"${ctest[@]}" --exclude-regex cuda_kernel
"${pytest[@]}" "$@"
[ $# = 0 ] || exit 0
"${pytest[@]}" tests/python/frameworks -m sample
if torch_is_cuda_build "$venv/bin/python"; then
  VENV=$venv tools/simulated_gpu.sh "${pytest[@]}" tests/python/cuda
  # Older versions of torch load NVRTC only if there is a driver, so this test needs one too.
  VENV=$venv tools/simulated_gpu.sh "${ctest[@]}" --tests-regex cuda_kernel
else
  echo "This torch is no CUDA build, so the tests on the simulated GPU are skipped." >&2
fi
