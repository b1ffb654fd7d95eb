#!/usr/bin/env bash
# Sets everything up and runs all tests. Arguments go to pytest, and leave out the simulated GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE

tools/setup.sh pytest pytest-xdist expecttest hypothesis transformers timm
tools/install_packages.sh chromium
tools/build_cpp.sh
ctest --test-dir "build/cpp-$(basename "$venv")" --parallel 2 --output-on-failure
"$venv/bin/python" -m pytest --numprocesses 2 "$@"
[ $# = 0 ] || exit 0
if torch_is_cuda_build "$venv/bin/python"; then
  VENV=$venv tools/simulated_gpu.sh "$venv/bin/python" -m pytest --numprocesses 2 tests/python/cuda
else
  echo "This torch is no CUDA build, so the tests on the simulated GPU are skipped." >&2
fi
