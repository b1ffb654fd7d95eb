#!/usr/bin/env bash
# Checks format, lint and types. Run tools/test.sh first, which sets up the environment.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
bin=$PWD/$venv/bin

tools/install_packages.sh clang-format-19 clang-tidy-19
"$bin/pip" install --quiet ruff==0.17.8 mypy==2.5.0
"$bin/ruff" check
"$bin/ruff" format --check
"$bin/mypy"
"$bin/python" tools/check_layers.py
tools/check_statics.sh "build/cpp-$(basename "$venv")"/csrc/*.so \
  "build/wheel-$(basename "$venv")"/bindings/CMakeFiles/_native.dir/Unity/*.o
git ls-files -z '*.cpp' '*.h' '*.cuh' | xargs -0 clang-format-19 --dry-run --Werror

# Folders are checked as the single translation units they are built as, which is much faster.
tidy() { "$bin/python" tools/tidy.py "$@"; }
tidy "build/cpp-$(basename "$venv")"
tidy "build/wheel-$(basename "$venv")" /bindings/CMakeFiles/_native
# The simulated GPU includes the CUDA kernel. It is built once for each CUDA build of torch.
simulated_gpu=$(find build -path 'build/simulated-gpu/*/compile_commands.json' -printf '%h' -quit)
if [ -n "$simulated_gpu" ]; then
  tidy "$simulated_gpu"
fi
