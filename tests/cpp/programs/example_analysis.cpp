// Adds the row that docs/architecture.md adds, in whatever program links or loads this file.

#include "analysis/fp16_range/fp16_range.h"
#include "session/consumers.h"

namespace simple_trace {

[[maybe_unused]] const bool has_example_row = [] {
  consumer_table().push_back(row_for(analysis::kFp16Range));
  return true;
}();

}  // namespace simple_trace
