#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <unordered_map>

#include "base/sweep.h"
#include "event/call.h"
#include "event/digest.h"
#include "session/crash_watch.h"
#include "session/filter.h"
#include "session/session.h"

namespace simple_trace {

namespace capture {
struct Collectors;
}
namespace recording {
class Recorder;
}

// Connects one thread to one session. It numbers, nests and filters the thread's calls, and passes
// them to the consumers. A call keeps the sink that it began in, so its step-out goes to the same
// consumers even if tracing was switched in between.
class ThreadSink {
 public:
  // How far a thread has got in one output. It carries over to later sessions with that output.
  struct Position {
    uint64_t next_index = 0;
    uint32_t depth = 0;
  };

  ThreadSink(std::shared_ptr<Session> session, const ThreadId& thread,
             std::shared_ptr<Position> position);
  ~ThreadSink();
  ThreadSink(const ThreadSink&) = delete;
  ThreadSink& operator=(const ThreadSink&) = delete;

  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] const ThreadId& thread() const { return thread_; }
  [[nodiscard]] std::span<const Session::Receiver> receivers() const { return receivers_; }
  [[nodiscard]] const Position& position() const { return *position_; }

  // An inner block's options decide what is printed, although this session's rules stay on.
  bool is_outer = false;
  std::shared_ptr<const capture::Collectors> collectors;  // the capture layer sets it

  // Makes `call`, whose `where` is already set, the thread's next call of `op`. Later calls are one
  // level deeper until end(). Returns whether any consumer wants call_into() and step_out() for it.
  [[gnu::always_inline]] bool begin(const Op& op, Call& call) {
    if (!opened_) [[unlikely]]
      open();
    call.op = &op;
    call.thread = thread_;
    call.index = position_->next_index++;
    call.depth = position_->depth++;
    call.clear();
    if (!untraced_.empty()) [[unlikely]]
      call.untraced.swap(untraced_);
    if (crash_watch_) crash_watch_->begin(call);
    return wants_every_call_ || shows(call);
  }
  void end() {
    --position_->depth;
    if (crash_watch_) crash_watch_->end();
  }
  void call_into(const Call& call);
  void step_out(const Call& call);
  // After begin(), whether these two may take the place of those. See Recorder for how they work.
  [[nodiscard]] bool takes_digests() const { return only_recorder_ != nullptr; }
  bool call_into(Call& call, const Digest& arguments, bool is_described);
  bool step_out(const Call& call, const Digest& results, bool is_described);
  void note_training_event(TrainingEvent& event);
  // For the next call's Call::untraced. Once it knows of any storage, it need not be told of more.
  void note_untraced(uint64_t storage);
  [[nodiscard]] bool wants_untraced() const {
    return untraced_.empty() || untraced_.front() != Call::kAnyStorage;
  }
  // See the members of Consumer with these names.
  std::optional<FindingError> take_error();
  std::optional<std::string> take_stop();
  void catch_up();
  // Null without `dump=`, and until the first begin().
  [[nodiscard]] DumpStore* dump_store() const { return usable() ? dump_store_ : nullptr; }

 private:
  // A forked child inherits its parent's sinks, and is in the middle of a call if an op forked.
  [[nodiscard]] bool usable() const { return !session_->failed && forks_ == process::forks; }
  void open();
  template <class Tell>
  void tell(const Tell& tell_one);
  bool shows(const Call& call) { return !is_outer && filter_.shows(call); }

  std::shared_ptr<Session> session_;
  ThreadId thread_;
  uint32_t forks_ = process::forks;
  std::shared_ptr<Position> position_;
  Filter filter_;
  std::vector<uint64_t> untraced_{Call::kAnyStorage};
  bool opened_ = false;
  bool wants_every_call_ = false;
  std::vector<Session::Receiver> receivers_;
  recording::Recorder* only_recorder_ = nullptr;
  DumpStore* dump_store_ = nullptr;
  std::optional<CrashWatch> crash_watch_;
};

// Owns everything that the tracer keeps for one thread. Nothing else is thread-local.
class ThreadState {
 public:
  // The capture layer and the Python binding are built separately, so their state is kept in parts
  // that this class knows only by slot. A part derives from Part, and names its slot as kSlot.
  struct Part {
    virtual ~Part() = default;
  };
  enum Slot : uint8_t {
    kRunningCalls,  // each layer has its own of these four
    kResultStats,
    kSnapshots,
    kTraining,
    kLabels,
    kScopes,
    kPythonStack,
    kNativeStack,
    kScriptErrors,
    kParameters,
    kScratch,
    kSpareLists,
    kTasks,
    kSlots
  };

  // Null once the state has been destroyed, after which other destructors may still run ops.
  static ThreadState* current() { return current_ != nullptr ? current_ : make_current(); }

  ThreadState() = default;
  ThreadState(const ThreadState&) = delete;
  ThreadState& operator=(const ThreadState&) = delete;

  // The sink of the session that this thread reports to, or null if it reports to none. It takes a
  // lock only after a switch has been touched.
  const std::shared_ptr<ThreadSink>& sink() {
    if (generation_ != process::generation.load(std::memory_order_acquire)) [[unlikely]]
      refresh();
    return sink_;
  }

  // Inside an inner block the thread may report to several sessions, and each op is then captured
  // once for each. A layer is what serves one of them. Layer 0 is the outermost, and is the current
  // one except while an InLayer lives.
  class InLayer {
   public:
    InLayer(ThreadState& thread, size_t layer) : thread_(thread), before_(thread.layer_) {
      thread.switch_layer(layer);
    }
    ~InLayer() { thread_.switch_layer(before_); }
    InLayer(const InLayer&) = delete;
    InLayer& operator=(const InLayer&) = delete;

   private:
    ThreadState& thread_;
    size_t before_;
  };
  [[nodiscard]] size_t layer() const { return layer_; }
  template <class Work>
  [[gnu::always_inline]] void for_each_layer(const Work& work) {
    if (!sink() || layers_.size() == 1) [[likely]]
      return work();
    // Any `work` may end a session, after which sink() works the layers out again.
    for (size_t layer = 0; sink() && layer < layers_.size(); ++layer) {
      const InLayer current(*this, layer);
      work();
    }
  }

  // Dropping a sink lets its files be closed. The next op takes a new one if need be.
  void drop_sinks();
  void drop_sinks_of_ended_sessions();

  // What `this_thread` knows this thread by. It is made at the first call.
  uint64_t tag();
  // See DispatchHooks::thread_tags.
  static std::vector<uint64_t> tags();
  // Some of torch's threads work for several others in turn, and so change sessions with no switch.
  // If this is true, call note_newest_tag() before sink().
  [[nodiscard]] bool depends_on_tags() const { return depends_on_tags_; }
  void note_newest_tag(uint64_t tag) {
    if (tag != newest_tag_) generation_ = 0;
  }

  template <class Derived>
  [[gnu::always_inline]] Derived& part() {
    if (!parts_[Derived::kSlot]) [[unlikely]]
      make_part<Derived>();
    return static_cast<Derived&>(*parts_[Derived::kSlot]);
  }

  // Hides the thread's ops, for a NoTraceGuard or for the tracer's own purposes. The calls nest.
  void mute(bool by_user);
  void unmute(bool by_user);
  [[nodiscard]] bool is_muted() const { return mutes_ > 0; }
  [[nodiscard]] bool is_muted_by_user() const { return users_mutes_ > 0; }

  // Dynamo's guards compare the thread's dispatch keys, so the key stays off while compiled code
  // runs.
  bool key_is_suppressed = false;
  // Whether gradients were on when compiled code was entered. It runs its own ops with them off.
  bool compiled_call_wants_grad = false;
  bool used_thread_pool = false;
  bool has_task_scopes = false;  // see session/tasks.h
  Symbol own_name;               // see session/thread_names.h
  // Handles of torch's callbacks: see capture/intercept/thread_tags.h.
  uint64_t own_tag = 0;
  uint64_t mute_tag = 0;

 private:
  struct Progress {
    std::weak_ptr<Destination> in;
    std::shared_ptr<ThreadSink::Position> position;
  };

  static constexpr size_t kSlotsOfLayer = kTraining + 1;

  static ThreadState* make_current();
  void refresh();
  std::shared_ptr<ThreadSink> sink_to(const std::shared_ptr<Session>& session,
                                      const ThreadId& thread);
  void switch_layer(size_t layer);
  template <class Derived>
  [[gnu::noinline]] void make_part() {
    parts_[Derived::kSlot] = std::make_unique<Derived>();
  }

  static constinit thread_local ThreadState* current_;

  uint64_t generation_ = 0;
  std::shared_ptr<ThreadSink> sink_;  // of the current layer
  std::vector<std::shared_ptr<ThreadSink>> layers_;
  size_t layer_ = 0;
  // To all the living sessions that it has reported to, since opening a sink is slow.
  std::vector<std::shared_ptr<ThreadSink>> sinks_;
  bool depends_on_tags_ = false;
  uint64_t newest_tag_ = 0;
  int mutes_ = 0;
  int users_mutes_ = 0;
  uint32_t forks_ = UINT32_MAX;
  int32_t tid_ = 0;
  std::unordered_map<const Destination*, Progress> positions_;
  Sweeper sweeper_;
  std::array<std::unique_ptr<Part>, kSlots> parts_;
  // By layer. Those of the current one are in `parts_` instead.
  std::vector<std::array<std::unique_ptr<Part>, kSlotsOfLayer>> parts_of_layers_;
};

void mute_this_thread(bool by_user);
void unmute_this_thread(bool by_user);

// While it lives, the tracer's own ops are kept out of the trace.
class Muted {
 public:
  Muted() { mute_this_thread(/*by_user=*/false); }
  ~Muted() { unmute_this_thread(/*by_user=*/false); }
  Muted(const Muted&) = delete;
  Muted& operator=(const Muted&) = delete;
};

}  // namespace simple_trace
