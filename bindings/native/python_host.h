#pragma once

namespace simple_trace::python {

// Lets the core reach sys.stdout, sys.stderr and the names of tensor subclasses.
void install_host();

}  // namespace simple_trace::python
