#pragma once

#include <string_view>

namespace simple_trace::dispatch {

// Boxing its arguments would change this op's behaviour, since its kernel compares their addresses.
// It passes the fallback by, and the net traces it.
inline constexpr std::string_view kUnboxableOp = "aten::addr";
inline constexpr std::string_view kUnboxableOverload = "out";

// Puts the fallback on the key, for good: dispatch tables cannot be changed safely while ops run.
// Returns false if another library holds the key.
bool register_fallback();

}  // namespace simple_trace::dispatch
