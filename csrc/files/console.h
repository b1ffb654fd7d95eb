#pragma once

#include <optional>

#include "files/own_file.h"
#include "trace/host.h"

// If a program closes its standard output, the next file that it opens gets the same descriptor.
// These functions distinguish such a file, which the tracer must not write to, from a deliberate
// redirection.
namespace simple_trace::files {

// Returns what the descriptor refers to, but only if that is certainly still where the program
// prints.
std::optional<Target> console_target(Console console);

// Records that the program really prints to whatever the descriptor now refers to.
void trust_console(Console console);
// Call this when tracing is enabled. Any redirection that was made before then counts as
// deliberate.
void trust_redirections();

}  // namespace simple_trace::files
