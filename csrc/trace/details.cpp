#include "trace/details.h"

#include "trace/spelling.h"

namespace simple_trace {

bool is_recording(const Options& options) {
  return lowercase(trimmed(options.output)).ends_with(".trace");
}

Details Details::of(const Options& options) {
  const bool recording = is_recording(options);
  return {.shapes = options.shapes.value_or(recording) || options.norms || options.hashes,
          .figures = {.summary = options.norms, .hash = options.hashes},
          .timing = options.timing.value_or(recording),
          .where = options.where.value_or(recording),
          .for_analysis = recording};
}

}  // namespace simple_trace
