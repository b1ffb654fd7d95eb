#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>

// What the tracer knows about particular operators, beyond what their schemas say.
namespace simple_trace::dispatch {

uint16_t traits_of(const c10::OperatorHandle& op);
bool writes_to(const c10::OperatorHandle& op, const c10::Argument& argument);
// See the members of Schema with these names.
bool ignores_values(const c10::OperatorHandle& op);
bool makes_zeros(const c10::OperatorHandle& op);
bool passes_results_on(const c10::OperatorHandle& op);

}  // namespace simple_trace::dispatch
