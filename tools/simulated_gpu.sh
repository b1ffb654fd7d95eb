#!/usr/bin/env bash
# Runs a command on two simulated GPUs, then counts its launches and its violations of CUDA's rules.
# It uses the Python on PATH if that has the package, and else .venv/ (or $VENV), which it sets up.
# Usage: tools/simulated_gpu.sh COMMAND [ARGUMENTS]
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
source "$root/tools/common.sh"
if [ $# = 0 ]; then
  echo "Name a command, such as: $0 python train.py" >&2
  exit 2
fi

python_is_set_up() {
  python3 -c 'from importlib import metadata
metadata.distribution("torch-simple-trace"), metadata.distribution("torch")' 2>/dev/null
}
if [ -n "${VENV:-}" ] || ! python_is_set_up; then
  PATH=$(cd "$root" && realpath -m "${VENV:-.venv}")/bin:$PATH
  python_is_set_up || (unset SIMPLE_TRACE && "$root/tools/setup.sh" >&2)
fi
site=$(folder_holding_torch python3)
if ! torch_is_cuda_build python3; then
  echo "The torch in $site is no CUDA build. Install one, or name another environment in VENV." >&2
  exit 2
fi

build=$root/build/simulated-gpu/$(cksum <<<"$site" | cut -d' ' -f1)
mkdir -p "$build"
(
  flock 9
  [ -e "$build/build.ninja" ] ||
    cmake -S "$root/tests/simulated_gpu" -B "$build" -G Ninja -DSITE_PACKAGES="$site" \
      -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)"
  cmake --build "$build"
) 9>"$build/lock" >"$build/log.$$" 2>&1 || {
  cat "$build/log.$$" >&2
  exit 2
}
rm "$build/log.$$"

# Every process that the command starts adds to one file of counts. The library is linked into the
# same temporary folder, because LD_PRELOAD cannot take a path that has a space in it.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
truncate --size 4096 "$scratch/counts"
ln -s "$build/libcuda.so.1" "$build/libcuda.so" "$scratch"
status=0
SIMULATED_GPU_COUNTS=$scratch/counts LD_PRELOAD=$scratch/libcuda.so.1${LD_PRELOAD:+:$LD_PRELOAD} \
  TRITON_LIBCUDA_PATH=$scratch TORCH_CUDNN_V8_API_DISABLED=1 "$@" || status=$?
read -r launches violations < <(od -An -t d8 -N 16 "$scratch/counts")
echo "simulated GPU: $launches launches, $violations violations" >&2
exit $status
