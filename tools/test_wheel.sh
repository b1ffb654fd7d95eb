#!/usr/bin/env bash
# Builds a wheel for the torch in .venv/ (or $VENV), installs it in a new environment outside the
# checkout, and traces a training step there with no compiler on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}
[ -x "$venv/bin/python" ] || tools/setup.sh
python=$PWD/$venv/bin/python
holder=$(folder_holding_torch "$python")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

PYTHON=$python tools/build_wheel.sh "$scratch"
auditwheel=$(find build/manylinux -path '*/bin/auditwheel' -print -quit)
"$auditwheel" show "$scratch"/*.whl | tr '\n' ' ' | grep -o 'consistent with[^"]*"manylinux_2_28[^"]*"'
cp examples/{train_step,log_of_zero}.py "$scratch"
cd "$scratch"
"$python" -m venv slim
slim/bin/pip install --quiet ./*manylinux_2_28*.whl
# The new environment's own packages come first, so it borrows only torch and what torch needs.
echo "$holder" >"$(slim/bin/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"

without_compiler() { env -i PATH="$scratch/slim/bin" XDG_CACHE_HOME="$scratch/cache" "$@"; }
without_compiler SIMPLE_TRACE=norms,output=run.trace python train_step.py
without_compiler simple-trace summary run.trace --top 0 | grep aten::addmm
# An exception must cross the libraries, which have parts of the C++ library linked in.
without_compiler SIMPLE_TRACE=check=raise python log_of_zero.py 2>raised.txt || true
grep NonFiniteError raised.txt
echo "The wheel works without a compiler."
