#pragma once

#include <atomic>
#include <optional>
#include <string_view>

#include "base/own_file.h"

// Once a program has closed its standard output, the next file that it opens gets the same number.
// These tell such a file from one that the program has redirected its output to.
namespace simple_trace {

enum class Console : uint8_t { Out = 1, Err = 2 };  // the descriptors' numbers

// In a notebook, Python's prints do not go to the descriptors, so the Python binding sets this.
struct PythonConsole {
  bool (*prints_to_descriptor)(Console console);
  // Writes where Python prints. Returns false if that is nowhere.
  bool (*write)(Console console, std::string_view text);
};
extern std::atomic<const PythonConsole*> python_console;

// What the descriptor leads to, if that is provably still where the program prints.
std::optional<Target> console_target(Console console);

// The program is known to print to whatever the descriptor now leads to.
void trust_console(Console console);
// The program asks for a trace, so any redirection that it has made by now was meant.
void trust_redirections();

}  // namespace simple_trace
