# What several scripts share. Source it.

# The header-only libraries of cmake/dependencies.cmake, as Debian names them.
header_packages=(libspdlog-dev libhwy-dev nlohmann-json3-dev libcli11-dev libxxhash-dev)

# Copies those libraries into a folder, for the CMake variable SIMPLE_TRACE_HEADERS.
copy_headers() {
  mkdir -p "$1"
  cp -rLp /usr/include/{spdlog,fmt,hwy,nlohmann,CLI,xxhash.h} "$1"
}

# Prints the folder that holds the given Python's torch. Importing torch would take seconds.
folder_holding_torch() {
  "$1" -c 'from importlib import metadata; print(metadata.distribution("torch").locate_file(""))'
}

# Succeeds if the given Python's torch is built for CUDA, whether or not there is a GPU.
torch_is_cuda_build() {
  [ -e "$(folder_holding_torch "$1")/torch/lib/libtorch_cuda.so" ]
}

# Runs two commands at once, and prints the second one's output after the first one's. It uses a
# pipeline, because a background job would ignore Ctrl-C. `set -e` has no effect inside them.
side_by_side() {
  local log status=0
  log=$(mktemp)
  "$2" >"$log" 2>&1 | "$1" || status=$?
  cat "$log"
  rm "$log"
  return $status
}
