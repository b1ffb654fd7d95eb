#pragma once

#include <simple_trace/simple_trace.h>

#include "values/figures.h"

namespace simple_trace {

// What is gathered about each call, once options that imply others are resolved.
struct Details {
  bool shapes = false;
  values::Wanted figures;
  bool timing = false;

  static Details of(const Options& options) {
    return {.shapes = options.shapes.value_or(false) || options.norms || options.hashes,
            .figures = {.summary = options.norms, .hash = options.hashes},
            .timing = options.timing.value_or(false)};
  }
};

}  // namespace simple_trace
