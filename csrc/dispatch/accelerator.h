#pragma once

#include <ATen/core/ivalue.h>

#include <optional>

#include "dispatch/frame.h"

// The tracer's dealings with devices other than the CPU. It touches only a device that an op has
// just used, so it never initialises one.
namespace simple_trace::dispatch {

// False for meta tensors, and for backends such as XLA on which reading a value cuts a graph.
bool runs_eagerly(c10::Device device);
// Whether work on the device's current stream is being captured into a graph instead of run.
bool is_capturing(c10::Device device);
// Does nothing during capture.
void wait_for_stream(c10::Device device);

// The accelerator that a call names, by a tensor or as an argument.
std::optional<c10::Device> accelerator_of(const Operator& serving,
                                          c10::ArrayRef<c10::IValue> arguments);
// Marks the frame's parent as having fallen back to the CPU, if this op shows that it has.
void note_cpu_fallback(const Frame& frame);

}  // namespace simple_trace::dispatch
