#!/usr/bin/env bash
# Builds a manylinux_2_28 wheel for the python3 on PATH (or $PYTHON), and puts it in FOLDER.
# Usage: tools/build_wheel.sh FOLDER [TORCH_RELEASE...]
# The wheel needs no compiler with the releases of torch that are named, such as 2.13.0 or
# 2.13.0+cpu. If none is, it takes that of the environment in .venv/ (or $VENV), or else the newest.
set -euo pipefail
folder=$(realpath -m "${1:?name the folder for the wheel, and then any releases of torch}")
shift
cd "$(dirname "$0")/.."
source tools/common.sh
python=${PYTHON:-python3}
work=$PWD/build/manylinux
machine=$(uname -m)
unset SIMPLE_TRACE IPEX_SIMPLE_TRACE

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "The wheel is built with compilers from conda-forge: install micromamba, mamba or conda." >&2
  exit 2
fi
conda_folder() {
  [ ! -e "$work/$1/complete" ] || return 0
  rm -rf "${work:?}/$1"
  "$conda" create --quiet --yes --prefix "$work/$1" --override-channels --channel conda-forge \
    "${@:2}" >&2
  touch "$work/$1/complete"
}

# The compiler is new, and the libraries that it links against are as old as manylinux_2_28 allows.
prepare_compiler() {
  local platform=linux-${machine/x86_64/64} prefix=$work/compiler/bin/$machine-conda-linux-gnu
  conda_folder compiler "gxx_impl_$platform=13" "sysroot_$platform=2.28"
  conda_folder backtrace --no-deps backtrace
  conda_folder old-runtime "libstdcxx-ng=8" "libgcc-ng=8"
  # What the old C++ library lacks is linked in statically. All the rest must be shared with torch,
  # above all the state of exceptions.
  mkdir -p "$work/link"
  echo "INPUT(\"$work/old-runtime/lib/libstdc++.so.6\" -l:libstdc++.a)" >"$work/link/libstdc++.so"
  # Conda's own specs would give each library a run path into the compiler's folder.
  "$prefix-g++" -dumpspecs >"$work/link/specs"
  cat >"$work/link/c++" <<END
#!/bin/sh
exec "$prefix-g++" -specs="$work/link/specs" -L"$work/link" -Wl,--exclude-libs,ALL "\$@"
END
  chmod +x "$work/link/c++"
  export CXX=$work/link/c++
  cmake_options+=(-C "cmake.define.SIMPLE_TRACE_BACKTRACE_ARCHIVE=$work/backtrace/lib/libbacktrace.a"
    -C "cmake.define.SIMPLE_TRACE_BACKTRACE_HEADER=$work/backtrace/include/backtrace.h")
}

# Debian's folder of headers also has those of its own, newer C library.
gather_headers() {
  tools/install_packages.sh cmake ninja-build "${header_packages[@]}"
  if [ -d /usr/include/hwy ]; then
    copy_headers "$work/include"
    cmake_options+=(-C "cmake.define.SIMPLE_TRACE_HEADERS=$work/include")
  fi
}

# Prints the folder that holds that release of torch, which it downloads without its dependencies.
folder_of_release() {
  local target=$work/torch-$1-$tag
  if [ ! -d "$target" ]; then
    rm -rf "$target.part"
    "$bin/pip" install --quiet --no-deps --no-compile --target "$target.part" "torch==$1" >&2
    mv "$target.part" "$target"
  fi
  echo "$target"
}

tag=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
bin=$work/tools-$tag/bin
[ -x "$bin/pip" ] || "$python" -m venv "$work/tools-$tag"
"$bin/pip" install --quiet scikit-build-core nanobind wheel auditwheel patchelf
torches=()
for release in "$@"; do
  holder=$(folder_of_release "$release")
  torches+=("$holder/torch")
done
if [ $# = 0 ]; then
  holder=$(folder_holding_torch "${VENV:-.venv}/bin/python" 2>/dev/null || folder_of_release "2.*")
  torches+=("$holder/torch")
fi

cmake_options=(-C "build-dir=$work/build-$tag")
gather_headers
prepare_compiler
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
echo "Building torch-simple-trace ..." >&2
CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 CMAKE_CXX_COMPILER_LAUNCHER=$(command -v ccache || true) \
  "$bin/pip" wheel --quiet --no-deps --no-build-isolation "${cmake_options[@]}" -w "$scratch/plain" .
"$bin/wheel" unpack --dest "$scratch/unpacked" "$scratch"/plain/*.whl >/dev/null
for torch in "${torches[@]}"; do
  echo "Compiling the tracer for $torch ..." >&2
  PYTHONPATH=$(echo "$scratch"/unpacked/*) "$bin/python" -B -c 'import pathlib, sys
from torch_simple_trace import _build
_build.build_into_package(pathlib.Path(sys.argv[1]))' "$torch"
done

pack_and_audit() {
  rm -rf "$scratch/packed" && mkdir "$scratch/packed"
  "$bin/wheel" pack --dest-dir "$scratch/packed" "$scratch"/unpacked/* >/dev/null
  PATH=$bin:$PATH auditwheel repair --plat "manylinux_2_28_$machine" --only-plat "$@" \
    "$scratch"/packed/*.whl
}
# The parts for torch are audited too. They need torch's libraries, which manylinux does not provide,
# so they then travel as data, and are unpacked only beside a torch that they fit.
pack_and_audit --wheel-dir "$scratch/audited" \
  --exclude libtorch_cpu.so --exclude libc10.so --exclude libsimple_trace_core.so
gzip --no-name "$scratch"/unpacked/*/torch_simple_trace/_ready_built/*/*.so
pack_and_audit --wheel-dir "$folder"
