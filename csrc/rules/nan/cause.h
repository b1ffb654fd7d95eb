#pragma once

#include <span>
#include <string>
#include <string_view>

#include "event/call.h"

// What the statistics prove about why an op made NaN or Inf.
namespace simple_trace::rules::nan {

struct Cause {
  std::string text;
  bool overflow = false;
  bool deliberate = false;
  bool is_exact = false;

  [[nodiscard]] bool is_undefined() const { return text.starts_with("0/0"); }
};

// `inputs` are the arguments that went into `result`. None of them held NaN, and `inf_came_in` says
// whether any held Inf. `input_maker` is the op that computed the first input, if that is known.
Cause find_cause(const Op& op, std::span<const Value* const> inputs, const TensorInfo& result,
                 bool inf_came_in, const Op* input_maker);

// Whether the op puts a NaN or Inf that it was given as a number into its result.
bool fills_in_non_finite(const Op& op, std::span<const Value* const> inputs);

// Whether data that arrived with NaN or Inf in it has the look of a mask or a placeholder.
bool looks_deliberate(const TensorInfo& tensor);

// Whether the function below can ever prove anything about this op.
bool has_known_bound(const Op& op);
// Whether the inputs' statistics prove that the op could not have made a NaN or Inf from them.
bool must_stay_finite(const Op& op, std::span<const Value* const> inputs, const TensorInfo& result);

}  // namespace simple_trace::rules::nan
