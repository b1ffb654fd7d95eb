#pragma once

#include <string_view>

namespace simple_trace::dispatch {

// Registers the fallback permanently, because dispatch tables cannot be changed safely while ops
// run. Returns false if another library holds the key.
bool register_fallback();

}  // namespace simple_trace::dispatch
