#pragma once

#include <cstdint>
#include <memory>

#include "event/call.h"
#include "session/filter.h"
#include "session/session.h"

namespace simple_trace {

// The calling thread's T, or null once that has been destroyed: destructors of other thread-locals
// and of statics still run ops after it.
template <class T>
T* per_thread() {
  static thread_local T* instance = nullptr;
  static thread_local bool ended = false;
  if (instance == nullptr && !ended) [[unlikely]] {
    struct Holder {
      T value;
      ~Holder() {
        instance = nullptr;
        ended = true;
      }
    };
    static thread_local Holder holder;
    instance = &holder.value;
  }
  return instance;
}

// One thread's part in one session: it numbers, nests and filters that thread's calls and passes
// them to its sink. A call keeps the lane it began in, so it steps out whatever was switched since.
class Lane {
 public:
  // Where a thread has got to in one output, which outlasts sessions.
  struct Position {
    uint64_t next_index = 0;
    uint32_t depth = 0;
  };

  // The calling thread's lane, or null if tracing is off for this process. Takes no lock unless a
  // switch was touched.
  static const std::shared_ptr<Lane>& current();
  // Lets go of the calling thread's lane if its session has ended, which closes its file.
  static void release_stale();
  static void release();
  // Whether a NoTraceGuard lives on the calling thread.
  static bool muted();

  Lane(std::shared_ptr<Session> session, const ThreadId& thread,
       std::shared_ptr<Position> position);

  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] const ThreadId& thread() const { return thread_; }

  [[nodiscard]] analysis::NanWatch* nan_watch() const { return sinks_.nan_watch.get(); }

  // Starts `call` afresh as the next call of `op`, one level deeper until end(). Returns whether
  // a sink wants it, which depends on its `where`; only then is it for call_into() and step_out().
  bool begin(const Op& op, Call& call);
  void end() { --position_->depth; }
  void call_into(const Call& call);
  void step_out(const Call& call);
  // Collects the figures that devices still owe this thread's output.
  void flush();

 private:
  // A forked child inherits its parent's lanes, in the middle of a call if an op forked.
  [[nodiscard]] bool usable() const { return !session_->failed && forks_ == process::forks; }

  std::shared_ptr<Session> session_;
  ThreadId thread_;
  uint32_t forks_ = process::forks;
  std::shared_ptr<Position> position_;
  Filter filter_;
  bool opened_ = false;
  Session::Sinks sinks_;
};

}  // namespace simple_trace
