#pragma once

#include <simple_trace/simple_trace.h>

#include "event/call.h"
#include "values/figures.h"

namespace simple_trace {

bool is_recording(const Options& options);
bool watches_for_nan(const Options& options);

// What is gathered about each call, once options that imply others are resolved.
struct Details {
  bool shapes = false;
  values::Wanted figures;
  bool timing = false;
  bool where = false;
  bool sync = false;
  // The events have times, and the figures of those inputs that an analysis needs.
  bool for_analysis = false;
  // They are printed as they come, so figures from a device are waited for.
  bool printed = false;
  // Nothing sees them but the search for NaN, so what that ignores is not gathered.
  bool only_for_nan = false;
  // Top-level calls are handed to a one-call check, and are written nowhere.
  bool observed = false;

  static Details of(const Options& options);
};

// Consumes the event stream. A sink is used by one thread at a time, and throws when it fails.
class Consumer {
 public:
  virtual ~Consumer() = default;
  virtual void call_into(const Call& call) = 0;
  virtual void step_out(const Call& call) = 0;
  // Waits for any late figures. Unlike the others, it may be called from any thread at any time.
  virtual void flush() {}
};

}  // namespace simple_trace
