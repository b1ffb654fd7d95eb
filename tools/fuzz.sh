#!/usr/bin/env bash
# Fuzzes the recording reader and the option parser with libFuzzer, each for SECONDS (default 60).
# A finding lands in build/fuzz/. Once it is fixed, put it in tests/fixtures/fuzz/ or in a test.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-60}

tools/install_packages.sh clang-19 libclang-rt-19-dev
cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-19 \
  -DSIMPLE_TRACE_TESTS=ON -DSIMPLE_TRACE_WITH_TORCH=OFF -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
cmake --build build/fuzz --parallel "$(nproc)" --target reader_fuzzer options_fuzzer

mkdir -p build/fuzz/{reader,options}
cp tests/fixtures/fuzz/* build/fuzz/reader
echo -n 'norms,output=a.trace,keep=1.5MB,steps=1-2,signal=usr2,rank=1' >build/fuzz/options/recording
echo -n 'on,op=a*,skip=views,phase=b*,depth=2,format=ipex,where=0' >build/fuzz/options/text
echo -n 'rank=[0,2-3],op="mm,where",output="~/a b,c.txt"' >build/fuzz/options/typed
echo -n 'dump=d,at=#3,process-1/thread-2:5,stop=nan,stop=7' >build/fuzz/options/evidence
for target in reader options; do
  "build/fuzz/tests/cpp/${target}_fuzzer" -max_total_time="$seconds" -timeout=10 -rss_limit_mb=2048 \
    -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/ "build/fuzz/$target"
done
