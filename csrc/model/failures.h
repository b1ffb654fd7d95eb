#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "event/finding.h"
#include "model/nesting.h"

namespace simple_trace::model {

// An op that raised, or that never returned.
struct Failure {
  Call innermost;
  std::optional<Call> outermost;  // what the program called, if that is another op
  bool went_on = false;           // its thread ran more ops afterwards
  DumpHandle handle{};            // with `dump=`

  // Enough of the error to recognise it in an exception, whose message may have lost its middle.
  [[nodiscard]] std::string_view start_of_error() const;
  // Adds the call, where it was, and its inputs. `synced` is whether the option `sync` was on.
  void describe(Finding& finding, bool synced) const;
};

// Keeps the last few failures among the calls that it is given.
class FailureLog {
 public:
  void begin(const Call& call) {
    ++threads_[call.thread].open_calls;
    if (any_at_end_ && call.depth == 0) [[unlikely]]
      note_going_on(call);
  }
  // `failed` is whether it raised or never returned.
  void end(const Call& call, bool failed, DumpStore* dump_store = nullptr);

  std::deque<Failure> raised;  // newest first
  std::vector<Failure> unfinished;
  uint64_t times_raised = 0;

 private:
  struct Thread {
    size_t open_calls = 0;
    std::optional<Call> innermost;  // of the failure that is unwinding
    DumpHandle handle;

    [[nodiscard]] bool is_idle() const { return open_calls == 0; }
  };

  void note_going_on(const Call& call);

  ThreadSlot<Thread> threads_;
  bool any_at_end_ = false;  // some thread's last call may be one that raised
};

}  // namespace simple_trace::model
