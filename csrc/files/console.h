#pragma once

#include <optional>

#include "files/own_file.h"
#include "trace/host.h"

// Once a program has closed its standard output, the next file that it opens gets the same number.
// These tell such a file from one that the program has redirected its output to.
namespace simple_trace::files {

// What the descriptor leads to, if that is provably still where the program prints.
std::optional<Target> console_target(Console console);

// The program is known to print to whatever the descriptor now leads to.
void trust_console(Console console);
// The program asks for a trace, so any redirection that it has made by now was meant.
void trust_redirections();

}  // namespace simple_trace::files
