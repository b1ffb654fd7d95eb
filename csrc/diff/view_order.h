#pragma once

#include <vector>

#include "event/call.h"
#include "stats/walk.h"

namespace simple_trace::diff {

// Where the elements of the tensor that last filled a storage lie in it.
class BaseLayout {
 public:
  BaseLayout() = default;
  explicit BaseLayout(const TensorInfo& base);

  // Equal for two views that take the same elements of their bases in the same order, even if the
  // bases lie differently in memory. It is 0 if that cannot be worked out.
  [[nodiscard]] uint64_t order_within(const TensorInfo& view) const;

 private:
  int64_t offset_ = 0;
  bool is_known_ = false;
  std::vector<stats::Walk::Axis> axes_;  // by rising stride; empty if the base is contiguous
};

}  // namespace simple_trace::diff
