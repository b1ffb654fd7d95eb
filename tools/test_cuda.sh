#!/usr/bin/env bash
# Builds, and runs the CUDA tests and the GPU benchmark, with the torch of the python3 on PATH (or
# $PYTHON). With the name of one of those three parts, it does only that one.
# Usage: tools/test_cuda.sh [--simulated] [build | tests | benchmark] [pytest arguments]
#        tools/test_cuda.sh --gather
# For a machine with no network, --gather first fills build/offline/, to be copied with the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
python=${PYTHON:-python3}
offline=$PWD/build/offline
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE

gather() {
  tools/install_packages.sh "${header_packages[@]}"
  rm -rf "$offline.part" && copy_headers "$offline.part/include"
  # These packages are pure Python, so they suit the other machine's version. 3.10 needs the last two.
  "$python" -m pip install --quiet --no-compile --target "$offline.part/python" \
    pip scikit-build-core nanobind pytest pytest-timeout pytest-xdist exceptiongroup tomli
  rm -rf "$offline" && mv "$offline.part" "$offline"
  echo "Copy the checkout, with build/offline/, and run tools/test_cuda.sh there." >&2
}

# Builds in a new environment that finds packages first in $python, and then in build/offline/.
build_offline() {
  "$python" -m venv --clear --without-pip "$VENV"
  site=$("$VENV/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$python" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
    >"$site/borrowed.pth"
  echo "$offline/python" >>"$site/borrowed.pth"
  echo "Building torch-simple-trace from build/offline/ ..." >&2
  "$VENV/bin/python" -m pip install --quiet --no-index --no-deps --no-build-isolation --ignore-installed \
    --config-settings "build-dir=build/wheel-$(basename "$VENV")" \
    --config-settings "cmake.define.SIMPLE_TRACE_HEADERS=$offline/include" .
  "$VENV/bin/python" -m torch_simple_trace build >/dev/null
}

build_online() {
  tools/setup.sh pytest pytest-timeout pytest-xdist && return
  echo "If this machine has no network, first run '$0 --gather' on one that has." >&2
  exit 2
}

on_gpu=()
case ${1:-} in
  --gather)
    gather
    exit
    ;;
  --simulated) on_gpu=(tools/simulated_gpu.sh) && shift ;;
  *) if ! nvidia-smi --list-gpus >&2; then
    echo "No GPU answers. To run on a simulated one: $0 --simulated" >&2
    exit 2
  fi ;;
esac

parts=(build tests benchmark)
case ${1:-} in build | tests | benchmark) parts=("$1") && shift ;; esac

if [ -d "$offline" ] && "$python" -c 'import torch' 2>/dev/null; then
  export VENV=${VENV:-.venv-offline}
  build=build_offline
else
  export VENV=${VENV:-.venv}
  build=build_online
fi

# The benchmark runs even if a test fails, since the GPU may be available only briefly.
status=0
for part in "${parts[@]}"; do
  if [ "$part" != build ] && [ ! -x "$VENV/bin/simple-trace" ]; then
    echo "Nothing is built in $VENV. First run: $0 build" >&2
    exit 2
  fi
  SECONDS=0
  case $part in
    build) "$build" ;;
    tests)
      "${on_gpu[@]}" "$VENV/bin/python" -m pytest --verbose --numprocesses auto --maxprocesses 4 \
        tests/python/cuda "$@" || status=$?
      ;;
    benchmark) "${on_gpu[@]}" "$VENV/bin/python" benchmarks/gpu.py || status=$? ;;
  esac
  echo "The $part took $SECONDS s." >&2
done
exit $status
