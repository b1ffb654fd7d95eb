#!/usr/bin/env bash
# Sets everything up and runs the tests, or with --quick a few of each feature.
# Usage: tools/test.sh [--quick] [pytest arguments]
# With any argument, the tests on the simulated GPU are left out. Tests that are marked `sweep` run
# only if -m selects them.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
build=build/cpp-$(basename "$venv")
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE
unset PYTHONDONTWRITEBYTECODE  # or each worker would compile all the tests on every run

[ "${1:-}" != --quick ] || set -- -m quick "${@:2}"
arguments=("$@")
# Other packages' plugins are not needed, and take seconds to load in each worker.
pytest=("$venv/bin/python" -m pytest --disable-plugin-autoload -p xdist -p timeout)

python_tests() {
  # Tests are handed out one at a time, so that no worker is left with a queue of slow ones.
  "${pytest[@]}" --numprocesses 2 --maxschedchunk 1 "${arguments[@]}"
}

cpp_and_gpu_tests() {
  ctest --test-dir "$build" --output-on-failure --timeout 120 --exclude-regex cuda_kernel || return
  [ ${#arguments[@]} = 0 ] || return 0
  if ! torch_is_cuda_build "$venv/bin/python"; then
    echo "This torch is no CUDA build, so the tests on the simulated GPU are skipped."
    return
  fi
  # Older versions of torch load NVRTC only if there is a driver, so the C++ test needs one too.
  # Compiling for several real GPUs is slow, and is left to tools/sweep.sh.
  VENV=$venv tools/simulated_gpu.sh "$build/tests/cpp/cuda_kernel_tests" '~*spills*' &&
    VENV=$venv tools/simulated_gpu.sh "${pytest[@]}" tests/python/cuda
}

tools/setup.sh pytest pytest-timeout pytest-xdist expecttest hypothesis transformers timm diffusers \
  accelerate ipykernel lightning peft duckdb pandas polars pyarrow xxhash playwright
tools/install_packages.sh chromium
tools/build_cpp.sh
side_by_side python_tests cpp_and_gpu_tests
