#pragma once

#include "event/call.h"

namespace simple_trace::model {

// Finds where one turn of the program's loop ends. That is where the step changes, but a program
// with no optimizer, or one that infers with gradients on, stays in one step.
class Iterations {
 public:
  // What ends an iteration, from the weakest sign to the strongest. A stronger one replaces a
  // weaker.
  enum class Sign : uint8_t { None, ModelRunsAgain, InferenceStep, BackwardPass, TrainingStep };

  // Give it each of the program's top-level calls as it ends. Returns None within an iteration.
  Sign end(const Call& call);

 private:
  Sign sign_in(const Call& call);

  Sign strongest_ = Sign::None;
  int64_t step_ = -1;
  bool is_in_backward_ = false;
  bool has_gradients_ = false;  // from this step
  const Site* first_site_ = nullptr;
  uint64_t first_parameter_ = 0;  // its storage
};

}  // namespace simple_trace::model
