#!/usr/bin/env bash
# Sets everything up and runs all tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE

tools/setup.sh pytest pytest-xdist expecttest hypothesis transformers timm
tools/install_packages.sh chromium
tools/build_cpp.sh
ctest --test-dir "build/cpp-$(basename "$venv")" --output-on-failure
"$venv/bin/python" -m pytest --numprocesses 2 "$@"
