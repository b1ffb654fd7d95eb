#pragma once

#include <span>

#include "capture/describe/describer.h"

// Fills in Call::memory. docs/architecture.md says when it looks for freed storages.
namespace simple_trace::capture {

void follow_arguments(RunningCall& running, std::span<const DescribedTensor> arguments);
// Call it for an op that has raised too.
void follow_results(RunningCall& running, std::span<const DescribedTensor> results);

}  // namespace simple_trace::capture
