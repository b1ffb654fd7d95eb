#pragma once

#include "base/symbol.h"
#include "session/thread_state.h"

// Follows torch.profiler.record_function, which is also how an optimizer announces its steps, and
// the calls of TorchScript's functions.
namespace simple_trace::capture {

// Call it under process::mutex().
void follow_labels(bool on);

struct Labels {
  Symbol innermost;
  bool in_optimizer_step = false;
  bool began_in_backward = false;
  // Of the outermost TorchScript module. The optimised parts of its graph no longer know it.
  Symbol script_class{};
};
Labels current_labels(ThreadState& thread);

}  // namespace simple_trace::capture
