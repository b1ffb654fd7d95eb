#!/usr/bin/env bash
# Fails if the given object files or libraries hold a function's static variable that the compiler
# locks while initialising it. csrc/base/leaked_singleton.h says why, and what to use instead.
set -euo pipefail

symbols=$(readelf --syms --wide --demangle "$@")
# The guard of a thread_local has the type TLS, and is no lock.
if grep --only-matching --perl-regexp ' OBJECT .* guard variable for \Ksimple_trace::.*\).*::.*' \
  <<<"$symbols"; then
  echo "A fork can leave these static variables locked. Use leaked_singleton() from base/leaked_singleton.h." >&2
  exit 1
fi
