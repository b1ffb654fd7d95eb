#include "session/hooks.h"

namespace simple_trace {

std::atomic<const PythonHooks*> python_hooks{nullptr};
std::atomic<const DispatchHooks*> dispatch_hooks{nullptr};

}  // namespace simple_trace
