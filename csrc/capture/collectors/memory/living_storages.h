#pragma once

#include <span>

#include "capture/describe/describer.h"

// Fills in Call::memory. Nothing tells the tracer that a storage has been freed, so it holds a weak
// reference to each, and goes through them now and then. docs/architecture.md says when.
namespace simple_trace::capture {

void follow_arguments(RunningCall& running, std::span<const DescribedTensor> arguments);
// Call it for an op that has raised too.
void follow_results(RunningCall& running, std::span<const DescribedTensor> results);

}  // namespace simple_trace::capture
