#!/usr/bin/env bash
# Leaves the package installed in .venv/ (or $VENV), with all that the demo and the tests need.
# PYTHON picks the interpreter for a new environment, and TORCH_VERSION a release of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
python=${PYTHON:-python3}

tools/install_packages.sh g++ cmake ninja-build ccache git catch2 "${header_packages[@]}"
if ! "$python" -c 'import ensurepip, os, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null; then
  tools/install_packages.sh python3 python3-venv python3-dev
fi

if [ ! -x "$venv/bin/pip" ]; then
  "$python" -m venv "$venv"
  # If $python already has a recent torch, use that one instead of downloading another. A .pth file
  # does this, because --system-site-packages would not help when $python is itself in a venv.
  at_hand=$("$python" -c 'import importlib.metadata as m
d = m.distribution("torch")
assert tuple(map(int, d.version.split(".")[:2])) >= (2, 10)
print(d.locate_file(""))' 2>/dev/null || true)
  if [ -n "$at_hand" ] && [ -z "${TORCH_VERSION:-}" ]; then
    site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "$at_hand" >"$site/borrowed-torch.pth"
  fi
fi

# pip takes seconds to find that it has nothing to do. A name with a version always goes to pip.
packages=("torch${TORCH_VERSION:+==$TORCH_VERSION}" numpy scikit-build-core nanobind "$@")
if ! "$venv/bin/python" -c 'import importlib.metadata, sys
for name in sys.argv[1:]: importlib.metadata.distribution(name)' "${packages[@]}" 2>/dev/null; then
  echo "Installing Python packages into $venv ..." >&2
  "$venv/bin/pip" install --quiet "${packages[@]}"
fi

# Installing takes seconds too, so it is skipped if nothing has changed. The stamp's first line
# stands for the sources and the last installation, and its second names the compiled tracer.
state() {
  find "$PWD" -mindepth 1 \( -name '.*' -o -name __pycache__ -o -path "$PWD/build" \
    -o -path "$PWD/tests" -o -samefile "$venv" \) -prune -o -type f -printf '%p %C@\n'
  stat -c %z "$(folder_holding_torch "$venv/bin/python")/torch/version.py"
  echo "${XDG_CACHE_HOME:-$HOME}"
}
installed() { stat -c %z "$venv/bin/simple-trace" 2>/dev/null; }
sources=$(state | cksum)
stamp=$venv/simple-trace.stamp
if [ -e "$stamp" ] && [ "$(head -1 "$stamp")" = "$sources $(installed)" ] &&
  [ -e "$(tail -1 "$stamp")" ]; then
  exit 0
fi

echo "Building torch-simple-trace ..." >&2
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
CMAKE_CXX_COMPILER_LAUNCHER=$(command -v ccache || true) "$venv/bin/pip" install --quiet \
  --no-build-isolation --config-settings "build-dir=build/wheel-$(basename "$venv")" .
library=$("$venv/bin/python" -m torch_simple_trace build)
printf '%s\n' "$sources $(installed)" "$library" >"$stamp"
