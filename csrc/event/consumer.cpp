#include "event/consumer.h"

#include "base/text.h"

namespace simple_trace {

bool is_recording(const Options& options) {
  return lowercase(trimmed(options.output)).ends_with(".trace");
}

bool watches_for_nan(const Options& options) {
  return !options.nan.empty() && options.nan != "0";
}

Details Details::of(const Options& options) {
  const bool recording = is_recording(options);
  const bool nan = watches_for_nan(options);
  const bool only_for_nan = nan && options.output.empty();
  const bool norms = options.norms || nan;
  return {.shapes = options.shapes.value_or(recording) || norms || options.hashes,
          .figures = {.summary = norms,
                      .hash = options.hashes && !only_for_nan,
                      .sketch = options.hashes && recording},
          .timing = options.timing.value_or(recording),
          .where = options.where.value_or(recording) || nan,
          .sync = options.sync,
          .for_analysis = recording || nan,
          .printed = !recording && !only_for_nan,
          .only_for_nan = only_for_nan};
}

}  // namespace simple_trace
