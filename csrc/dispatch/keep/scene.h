#pragma once

#include <memory>
#include <optional>

#include "dispatch/keep/picture.h"

namespace simple_trace::dispatch {

// All that goes into one call's dump.
struct Scene {
  Picture arguments;
  Picture circumstances;
  bool is_in_module = false;
  bool is_transformed = false;
  std::shared_ptr<const Picture> module_inputs{};  // null if they are unknown
  std::optional<c10::Stream> stream{};             // of the op, on an accelerator
  CopyTo target = CopyTo::SameDevice;

  // The files refer to whatever is still on loan.
  Exhibit to_exhibit() &&;
};

}  // namespace simple_trace::dispatch
