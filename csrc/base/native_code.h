#pragma once

#include <cstdint>

#include "base/symbol.h"

namespace simple_trace {

// What the process's symbols and debug information say about one address in its code.
struct NativeCode {
  // Empty unless it is the program's own code. If that has no debug information, this is the name
  // of the function, or else of the binary with an offset, and `line` is 0.
  Symbol file{};
  int32_t line = 0;
  bool is_in_package = false;      // that pip or conda has installed
  bool is_optimizer_step = false;  // of torch::optim, or of a class that derives from it
  bool is_boundary = false;  // autograd's engine or Python, whose callers did not ask for the op
};

// Each address is resolved once. Without `reads_torch`, torch's own functions are not told apart,
// which spares reading its symbols unless the program's own code is met.
const NativeCode& native_code_at(uintptr_t address, bool reads_torch);

}  // namespace simple_trace
