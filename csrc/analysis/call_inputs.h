#pragma once

#include <vector>

#include "trace/event.h"

// Which of a call's arguments flow into its results.
namespace simple_trace::analysis {

// A tensor whose storage is known.
bool is_followed(const Value& value);
bool is_read(const Call& call, const Value& argument);
bool is_among_arguments(const Call& call, uint64_t storage);
// The arguments that went into a result. A foreach or fused op treats its lists item by item.
std::vector<const Value*> inputs_of(const Call& call, size_t result);

}  // namespace simple_trace::analysis
