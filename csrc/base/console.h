#pragma once

#include <atomic>
#include <optional>
#include <string_view>

#include "base/own_file.h"

// If a program closes its standard output, the next file that it opens gets the same descriptor.
// These functions distinguish such a file, which the tracer must not write to, from a deliberate
// redirection.
namespace simple_trace {

enum class Console : uint8_t { Out = 1, Err = 2 };  // the descriptors' numbers

// In a notebook, Python's prints do not go to the descriptors, so the Python binding sets this.
struct PythonConsole {
  bool (*prints_to_descriptor)(Console console);
  // Writes where Python prints. Returns false if that is nowhere.
  bool (*write)(Console console, std::string_view text);
};
extern std::atomic<const PythonConsole*> python_console;

// Returns what the descriptor refers to, but only if that is certainly still where the program
// prints.
std::optional<Target> console_target(Console console);

// Records that the program really prints to whatever the descriptor now refers to.
void trust_console(Console console);
// Call this when tracing is enabled. Any redirection that was made before then counts as
// deliberate.
void trust_redirection(Console console);

}  // namespace simple_trace
