#pragma once

#include <simple_trace/simple_trace.h>

#include <optional>
#include <span>
#include <string>

#include "event/call.h"
#include "event/exception_event.h"
#include "event/training_event.h"
#include "stats/tensor_stats.h"

namespace simple_trace {

// Which details of each call are gathered, were recorded, or are to be printed.
struct Details {
  bool shapes = false;
  stats::Wanted stats{};
  bool timing = false;
  bool where = false;
  bool sync = false;
  bool exceptions = false;    // a recording has fatal exceptions and process groups
  bool intermittent = false;  // `steps` or `signal` may have left ops out
  bool training = false;      // see event/training_event.h; it needs summaries and explanations
  bool memory = false;        // see Call::memory
  bool scratch = false;       // with what kernels allocate for themselves

  // Those that the options ask for by name. Statistics imply shapes.
  static Details of(const Options& options);
};

// What a consumer needs from the capture layer. That layer gathers what any consumer needs, and
// never learns who asked for it.
struct Needs {
  Details details{};
  bool start_times = false;
  // Statistics of the inputs that no op has made, and of all the inputs of an op that goes wrong.
  bool input_stats = false;
  bool view_stats = false;      // of views too, and of the results that composite ops pass on
  bool whole_stats = false;     // even of a large tensor of which an op touches little
  bool kernel_insides = false;  // the calls that torch's kernels make internally
  bool exact_stats = false;     // even if they cost a device without the CUDA kernel extra work
  // Each call should be complete when it is handed over, so the program waits for statistics from
  // devices. Those of a stream that is stuck still come late.
  bool waits_for_devices = false;
  bool live_results = false;  // see Call::live_results
  bool may_raise = false;     // see Consumer::take_error()
  // What it takes to explain a failure: every call's arguments and location even if `details`
  // leaves them out, the names of parameters, process groups, and the history of autograd's nodes.
  bool explanations = false;
  bool peaks = false;       // frees are noticed soon enough to tell the peak of memory
  bool crashes = false;     // see Consumer::note_crash()
  bool dump_store = false;  // see event/dump_store.h
  bool may_stop = false;    // see Consumer::take_stop()
  // Each of these tests belongs to one consumer, so a union takes whichever is not null.
  // Chooses the results that get the fingerprints of `details.stats.rows`. Null chooses all.
  bool (*wants_rows_of)(const Call& call, const TensorInfo& result) = nullptr;
  // Whether a tensor that was written outside any module is worth a slow search for its name.
  bool (*wants_name_of)(const TensorInfo& written) = nullptr;

  Needs& operator|=(const Needs& other);
};

// A segfault, an abort or a similar signal that came while an op was running.
struct Crash {
  int signal;
  bool is_fatal;          // or else the program has a handler for it
  bool is_on_its_thread;  // or else on one that runs no ops, such as those of a kernel's pool
  const Call& innermost;
  const Call& outermost;
};

// A finding that is to be raised in the program.
struct FindingError {
  std::string report;
  std::string json;
  bool is_non_finite;  // see NonFiniteError
};

// Receives calls as they begin and end. Its functions throw if it fails, and it is then dropped.
class Consumer {
 public:
  virtual ~Consumer() = default;
  virtual void call_into(const Call& call) = 0;
  virtual void step_out(const Call& call) = 0;
  virtual void note_training_event(const TrainingEvent& /*event*/) {}
  // Waits for the statistics that devices are still computing. Any thread may call it at any time.
  virtual void flush() {}
  // A thread will give it no more calls.
  virtual void end_thread() {}
  // An exception has ended the program or a part of it.
  virtual void note_exception(const ExceptionEvent& /*exception*/) {}
  // It is called in a signal handler, so it may neither allocate nor lock.
  virtual void note_crash(const Crash& /*crash*/) const noexcept {}
  // Tracing is ending or pausing, and of the storages that ops have used only these are alive. It
  // comes only with sketches. One consumer is enough to keep them, so it returns whether it has.
  virtual bool take_live_storages(std::span<const uint64_t> /*sorted_storages*/) { return false; }
  // A notebook's next cell begins, so whatever was reported before is to be reported again.
  virtual void start_afresh() {}
  // It is asked for between top-level ops.
  virtual std::optional<FindingError> take_error() { return std::nullopt; }
  // What to say before opening the debugger on this thread. It is asked for whenever a call has
  // begun or stepped out.
  virtual std::optional<std::string> take_stop(const ThreadId& /*thread*/) { return std::nullopt; }
  // Waits for devices until it has released every call that it holds. An op is about to run.
  virtual void catch_up() {}
};

}  // namespace simple_trace
