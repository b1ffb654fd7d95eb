#!/usr/bin/env bash
# Runs all tests against one release of torch, in an environment of its own.
# Usage: [PYTHON=python3.10] tools/test_torch_version.sh 2.10.0 [pytest arguments]
set -euo pipefail
version=${1:?name a torch version, such as 2.10.0}
shift
TORCH_VERSION=$version VENV=${VENV:-.venv-$version} exec "$(dirname "$0")/test.sh" "$@"
