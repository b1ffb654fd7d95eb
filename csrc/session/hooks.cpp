#include "session/hooks.h"

namespace simple_trace {

std::atomic<const Host*> host{nullptr};
std::atomic<const Capture*> capture{nullptr};

}  // namespace simple_trace
