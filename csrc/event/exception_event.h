#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "event/call.h"

namespace simple_trace {

// A Python exception that has ended the program or a part of it.
struct ExceptionEvent {
  // What it ended. Recordings hold these numbers.
  enum class Reach : uint8_t {
    Process,
    Task,    // a test or a notebook's cell
    Block,   // the `with` block that was traced; the program may have caught it further out
    Exit,    // nothing yet, but its handler called sys.exit()
    Thread,  // one that is not the main thread
  };

  Reach reach = Reach::Process;
  std::string type;     // "RuntimeError"
  std::string message;  // its start and its end, if it is long
  std::string causes;   // the first lines of the exceptions that it was raised `from`
  // Not a real call. It holds the time, the thread and the location from the traceback. Its
  // arguments are the parameters that DDP says got no gradient, if that is the error.
  Call raising;
  // If one of autograd's nodes failed, the call that made the node. Its `where.node` is set.
  std::optional<Call> forward;
  // A later call that wrote to a tensor which that node had saved. The tensor is its only argument.
  std::optional<Call> overwriter;

  [[nodiscard]] bool says(std::string_view text) const {
    return message.find(text) != std::string::npos || causes.find(text) != std::string::npos;
  }
  // By `nan=raise` or `check=raise`, whose own finding explains it.
  [[nodiscard]] bool was_raised_by_tracer() const {
    return type == "NonFiniteError" || type == "CheckError";
  }
  [[nodiscard]] bool is_interrupt() const { return type == "KeyboardInterrupt"; }
};

}  // namespace simple_trace
