#pragma once

#include <simple_trace/simple_trace.h>

#include "values/figures.h"

namespace simple_trace {

bool is_recording(const Options& options);

// What is gathered about each call, once options that imply others are resolved.
struct Details {
  bool shapes = false;
  values::Wanted figures;
  bool timing = false;
  bool where = false;
  // The events are for analyses rather than for reading at once: they have times, the figures of
  // inputs that are new, and no wait for figures from a device.
  bool for_analysis = false;

  static Details of(const Options& options);
};

}  // namespace simple_trace
