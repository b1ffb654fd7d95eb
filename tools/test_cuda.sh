#!/usr/bin/env bash
# Runs the CUDA tests and the GPU benchmark, with the torch of the python3 on PATH (or $PYTHON).
# Usage: tools/test_cuda.sh [--simulated] [pytest arguments]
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
  export VENV=${VENV:-.venv-offline}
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

if [ -d "$offline" ] && "$python" -c 'import torch' 2>/dev/null; then
  build_offline
elif ! tools/setup.sh pytest pytest-timeout pytest-xdist; then
  echo "If this machine has no network, first run '$0 --gather' on one that has." >&2
  exit 2
fi
export VENV=${VENV:-.venv}

# The benchmark runs even if a test fails, since the GPU may be available only briefly.
status=0
"${on_gpu[@]}" "$VENV/bin/python" -m pytest --numprocesses auto --maxprocesses 4 \
  tests/python/cuda "$@" || status=$?
"${on_gpu[@]}" "$VENV/bin/python" benchmarks/gpu.py
exit $status
