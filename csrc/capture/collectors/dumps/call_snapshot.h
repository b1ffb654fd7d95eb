#pragma once

#include <memory>
#include <optional>

#include "capture/collectors/dumps/tensor_snapshot.h"
#include "capture/collectors/dumps/torch_settings.h"

namespace simple_trace::capture {

// The settings and the random state that an op began with.
struct OpContext {
  bool grad;
  bool inference;
  bool deterministic;
  bool is_transformed;
  c10::ScalarType default_dtype;
  c10::DeviceType device_type;
  std::optional<c10::ScalarType> autocast_dtype;
  c10::Device random_device;
  at::Tensor random_state;  // undefined unless the op draws numbers
  std::vector<TorchSetting> settings;
};

// All that goes into one call's dump.
struct CallSnapshot {
  TensorSnapshot arguments;
  OpContext op_context;
  bool is_in_module = false;
  std::shared_ptr<const TensorSnapshot> module_inputs{};  // null if they are unknown
  std::optional<c10::Stream> stream{};                    // of the op, on an accelerator
  CopyTo target = CopyTo::SameDevice;

  // The files refer to the storages that are still borrowed.
  DumpFiles to_dump_files() &&;
};

}  // namespace simple_trace::capture
