#pragma once

#include <string_view>

namespace simple_trace::dispatch {

// Puts the fallback on the key, for good: dispatch tables cannot be changed safely while ops run.
// Returns false if another library holds the key.
bool register_fallback();

}  // namespace simple_trace::dispatch
