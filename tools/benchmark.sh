#!/usr/bin/env bash
# Sets everything up and prints the figures of docs/performance.md, as JSON.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/common.sh
venv=${VENV:-.venv}

tools/setup.sh transformers timm pyarrow xxhash >&2
tools/install_packages.sh time
tools/build_cpp.sh --target values_benchmark cpp_benchmark >&2
"build/cpp-$(basename "$venv")/benchmarks/values_benchmark"
"build/cpp-$(basename "$venv")/benchmarks/cpp_benchmark"
"$venv/bin/python" benchmarks/targets.py
"$venv/bin/python" benchmarks/overhead.py
"$venv/bin/python" benchmarks/reading.py
"$venv/bin/python" benchmarks/many_ranks.py
"$venv/bin/python" benchmarks/comparing.py
"$venv/bin/python" benchmarks/starting.py
if "$venv/bin/python" -c 'import torch; exit(not torch.cuda.is_available())'; then
  "$venv/bin/python" benchmarks/gpu.py
elif torch_is_cuda_build "$venv/bin/python"; then
  VENV=$venv tools/simulated_gpu.sh "$venv/bin/python" benchmarks/gpu.py
fi
