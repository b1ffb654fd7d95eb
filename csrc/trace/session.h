#pragma once

#include <simple_trace/simple_trace.h>

#include <atomic>
#include <cstdint>
#include <memory>

#include "sinks/open_sinks.h"
#include "trace/destination.h"
#include "trace/details.h"
#include "trace/event.h"

namespace simple_trace {

// One enabling of the tracer: its options and its output, shared by all threads.
class Session {
 public:
  // Throws std::invalid_argument for a bad option or an unwritable path.
  explicit Session(const Options& given);

  const Options options;
  const Details details;
  Destination& destination;
  const uint64_t thread_mark;  // what `this_thread` asks a thread to carry, or 0

  std::atomic<bool> failed{false};

  [[nodiscard]] bool traces_rank(int rank) const;
  // A sink for one thread. The first in each process opens the output. Call it under
  // process::mutex().
  std::unique_ptr<Sink> open_sink(const ThreadId& thread);

 private:
  int console_descriptor_;
  SinkFactory make_sink_;
  ThreadId opened_by_;
};

}  // namespace simple_trace
