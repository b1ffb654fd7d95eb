#pragma once

namespace simple_trace::python {

// Lets the core reach sys.stdout, sys.stderr, class names and the stack.
void install_host();

}  // namespace simple_trace::python
