#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

namespace simple_trace::capture {

// A setting that can change what an op computes, as the call in `torch._C` that restores it.
struct TorchSetting {
  std::string setter;
  std::vector<c10::IValue> arguments;
};

// As they are for the calling thread.
std::vector<TorchSetting> current_torch_settings();

}  // namespace simple_trace::capture
