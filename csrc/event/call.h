#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/process.h"
#include "base/symbol.h"
#include "event/op_facts.h"
#include "event/where.h"
#include "stats/tensor_stats.h"

// Plain descriptions of ops and their calls, with no torch type in them.
namespace simple_trace {

// An operator together with the kernel that serves it.
struct Op {
  // What only the running torch can tell about the op. Recordings hold these numbers.
  enum Trait : uint16_t {
    kView = 1 << 0,        // its result shares an argument's memory and changes no value
    kAllocation = 1 << 1,  // its result is memory that nothing has written yet
    kDelegates = 1 << 2,   // its kernel computes only by calling other ops
    kCollective = 1 << 3,  // its result arrives after it returns
    kOverwrites = 1 << 4,  // it does not read the arguments that it writes to
    kExamines = 1 << 5,  // it hands its first argument's values to the program, or chooses by them
    kTorchKernel = 1 << 6,  // one of torch's own kernels, whose nested ops work on scratch buffers
    kBringsData = 1 << 7,   // a view of data from outside torch, such as a numpy array
    kCompiled = 1 << 8,     // a compiled graph or, unless it delegates, a fused kernel in one
    kNote = 1 << 9,         // not an op: its arguments are lines that a probe printed
    kReplay = 1 << 10,      // a device runs a captured graph, which may write to any of its memory
    kRandom = 1 << 11,      // torch tags it nondeterministic_seeded
    kSyncs = 1 << 12,       // torch tags it data_dependent_output
    kPointwise = 1 << 13,   // torch tags it pointwise
  };

  Symbol name;  // "aten::add.Tensor"
  Symbol kernel;
  uint16_t traits = 0;
  uint32_t id = 0;  // small and dense
  Facts facts{};    // looked up by its name, and not recorded

  // The one Op with these fields. It lives until the process ends.
  static const Op& intern(Symbol name, Symbol kernel, uint16_t traits);

  [[nodiscard]] bool is(unsigned any_of_traits) const { return (traits & any_of_traits) != 0; }
  [[nodiscard]] bool has(std::same_as<Fact> auto... any_of_facts) const {
    return facts.has(any_of_facts...);
  }
  [[nodiscard]] bool is_fused_kernel() const { return is(kCompiled) && !is(kDelegates); }
  // "aten::add"
  [[nodiscard]] std::string_view name_without_overload() const {
    return name.text().substr(0, name.text().find('.'));
  }
};

inline constexpr int64_t kUnknownSize = -1;  // symbolic, or ragged in a nested tensor

// Statistics that a device is still computing.
class PendingStats {
 public:
  virtual ~PendingStats() = default;
  // Whether they have come, or never will.
  [[nodiscard]] virtual bool ready() const = 0;
  // Waits for a few seconds at most. Hold no lock that another thread's ops need, since the device
  // may be waiting for those.
  virtual void wait(stats::Wait how) const = 0;
  // If they have not come, what it returns has a gap.
  [[nodiscard]] virtual stats::TensorStats get() const = 0;
};

inline constexpr std::string_view kGradientRole = "grad";

struct TensorInfo {
  static constexpr int64_t kUnnumbered = -1;

  Symbol dtype;  // "float32"
  Symbol device;
  Symbol form;  // empty for a plain dense tensor, else "sparse_coo", "batched", a class name, ...
  Symbol placements;  // of a DTensor: "Shard(0), Replicate()"
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // empty if contiguous
  // Equal for tensors that share memory, and 0 if unknown. A freed storage's number may come back.
  uint64_t storage = 0;
  int64_t offset = 0;
  bool fills_storage = false;
  bool trainable = false;  // a leaf that requires a gradient
  bool in_graph = false;   // it requires a gradient, whether or not it is a leaf
  bool written = false;    // the op writes to it in place
  // No op has used the storage before. Known only with statistics, and outside views and kernels.
  bool is_new = false;
  Symbol parameter;  // "Net.fc.weight", for that parameter, its gradient or its optimizer state
  Symbol role;       // empty for the parameter itself, else kGradientRole or a key of that state
  stats::TensorStats stats;
  std::shared_ptr<const PendingStats> late;  // in place of `stats`
  // The result that it is, or 0 if no traced op made it. TensorIds adds this note to calls that
  // others own.
  mutable int64_t id = kUnnumbered;

  // The same as assigning {}, but it keeps its buffers.
  void clear() {
    dtype = device = form = placements = parameter = role = {};
    shape.clear();
    strides.clear();
    storage = offset = 0;
    id = kUnnumbered;
    fills_storage = trainable = in_graph = written = is_new = false;
    stats.clear();
    late = nullptr;
  }

  [[nodiscard]] bool has_stats() const { return stats.summary || stats.hash || late; }
  // Null if there is none, or if it does not fit the shape, as in a damaged recording.
  [[nodiscard]] const stats::Box* box() const {
    return stats.box && stats.box->size() == shape.size() ? stats.box.get() : nullptr;
  }
  [[nodiscard]] bool is_parameter() const {
    return trainable || (!parameter.empty() && role.empty());
  }
  // A double, because the sizes in a damaged recording may be anything.
  [[nodiscard]] double elements() const {
    double count = 1;
    for (const int64_t size : shape) count *= static_cast<double>(size);
    return count;
  }
};

// An argument or a result. Only the member that `kind` names is meaningful, and `tensor` is empty
// for the other kinds.
struct Value {
  enum class Kind : uint8_t {
    None,
    Bool,    // integer
    Int,     // integer
    Float,   // real
    Word,    // text, shown as it is: a dtype, a device, the name of a type
    String,  // text, shown in quotes
    Tensor,  // tensor
    List,    // integer: how many of the following values are its items, none of them a list
  };

  Kind kind = Kind::None;
  Symbol name;  // of the argument; empty for returned values and for list items
  int64_t integer = 0;
  double real = 0;
  std::string text;
  TensorInfo tensor;
};

// A sequence of values that keeps their buffers when cleared, so describing an op allocates
// nothing.
class Values {
 public:
  Values() = default;
  Values(const Values& other) : slots_(other.begin(), other.end()), size_(other.size_) {}
  Values& operator=(const Values& other) {
    if (this != &other) slots_.assign(other.begin(), other.end());
    size_ = other.size_;
    return *this;
  }
  Values(Values&&) = default;
  Values& operator=(Values&&) = default;

  [[gnu::always_inline]] Value& add(Value::Kind kind, Symbol name = {}) {
    if (end() == std::to_address(slots_.end())) [[unlikely]]
      grow();
    Value& value = slots_[size_++];
    if (std::exchange(value.kind, kind) == Value::Kind::Tensor) value.tensor.clear();
    value.name = name;
    return value;
  }
  void clear() { size_ = 0; }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  Value& operator[](size_t i) { return slots_[i]; }
  const Value& operator[](size_t i) const { return slots_[i]; }
  Value* begin() { return slots_.data(); }
  Value* end() { return slots_.data() + size_; }
  [[nodiscard]] const Value* begin() const { return slots_.data(); }
  [[nodiscard]] const Value* end() const { return slots_.data() + size_; }

 private:
  [[gnu::noinline]] void grow() { slots_.emplace_back(); }

  std::vector<Value> slots_;
  size_t size_ = 0;
};

struct ThreadId {
  int32_t pid = 0;
  int32_t tid = 0;
  int32_t rank = process::kNoRank;
  // The prefix of its calls' indexes in reports, such as "process-2/" or "thread-1:". Unlike the
  // numbers above, it is the same in every run. It is empty for a main thread.
  Symbol name{};

  [[nodiscard]] bool is_in_worker() const {
    return name.text().find('/') != std::string_view::npos;
  }
  auto operator<=>(const ThreadId& other) const {
    return std::tie(pid, tid, rank) <=> std::tie(other.pid, other.tid, other.rank);
  }
  bool operator==(const ThreadId& other) const {
    return tid == other.tid && pid == other.pid && rank == other.rank;
  }
};

inline constexpr int64_t kUntimed = -1;

// The process group of a collective, a send or a receive.
struct GroupUse {
  Symbol name;   // the same on all its ranks; empty if unknown
  Symbol ranks;  // its members' ranks in the job: see event/rank_list.h
  // How many of the group's collectives came before, or how many such messages with that peer.
  uint64_t ordinal = 0;
};

// A storage has appeared, changed its size, or been freed.
struct MemoryChange {
  // Recordings hold these numbers.
  enum class Kind : uint8_t {
    Made,
    Found,    // it was there before any traced op used it
    Resized,  // these two have only `serial` and `bytes`
    Freed,
  };

  Kind kind = Kind::Made;
  uint64_t serial = 0;  // never used again in that process's recording
  int64_t bytes = 0;
  Symbol device{};
  const Site* site = &kUnknownSite;  // of the op that made it or first used it
  bool is_borrowed = false;          // from numpy, a file or another process
  bool is_restated = false;  // as one of all that are alive, for a reader who missed the start

  // No storage has this serial. Freeing it says that a step or a backward pass has begun with too
  // many storages alive to look for frees among them.
  static constexpr uint64_t kFreesAreLate = 0;
};

// One call of an op. The second group of members is filled when it steps out.
struct Call {
  static constexpr uint64_t kAnyStorage = 0;  // see `untraced`

  const Op* op = nullptr;
  ThreadId thread;
  uint64_t index = 0;
  uint32_t depth = 0;
  int64_t time_ns = 0;  // since the epoch
  Where where;
  Values arguments;
  GroupUse group;
  // Storages that untraced ops of its thread have made or changed since the last call, in rising
  // order. Their numbers may be those of earlier results.
  std::vector<uint64_t> untraced;

  bool arguments_reread = false;  // some got their statistics only now
  Values results;                 // what it returned, then the other arguments that it wrote to
  int64_t duration_ns = kUntimed;
  bool fell_back_to_cpu = false;
  bool raised = false;
  std::string error;  // the first line of the message, if that could be read
  // Storages that were found meanwhile to have been freed. Only timed recordings hold them.
  std::vector<uint64_t> freed;
  // With Details::memory, what has changed since the last call that stepped out.
  std::vector<MemoryChange> memory;
  // The TensorImpl of each tensor among the results. They are valid only during step_out().
  std::vector<void*> live_results;

  // Whether one of its results or arguments holds no values: see Fact::OpaqueResult.
  [[nodiscard]] bool is_opaque_result(size_t position) const {
    return op->facts.is_opaque_result(position) && !results[position].tensor.written;
  }
  [[nodiscard]] bool is_opaque_argument(const Value& argument) const {
    return op->has(Fact::TakesOpaque) && op->facts.is_opaque_argument(argument.name.text());
  }

  // Null if it has no argument of that name.
  [[nodiscard]] const Value* argument(std::string_view name) const;
  // Whether that argument is there, and is neither false nor 0.
  [[nodiscard]] bool is_set(std::string_view name) const;
  // Whether it runs as in training, if it is a dropout or a batch norm that could run either way.
  [[nodiscard]] std::optional<bool> is_in_training_mode() const;

  [[nodiscard]] std::string_view message() const {
    return error.empty() ? std::string_view("(message not available)") : error;
  }

  // A checkpoint ends its recomputation early by raising a private exception, which has no message.
  [[nodiscard]] bool was_stopped_by_checkpoint() const {
    return raised && error.empty() && where.phase == Phase::Recompute;
  }
  [[nodiscard]] bool failed() const { return raised && !was_stopped_by_checkpoint(); }

  [[nodiscard]] bool ran_out_of_memory() const {
    return error.find("out of memory") != std::string::npos ||
           error.find("can't allocate memory") != std::string::npos;
  }

  // A copy without the arguments and the outcome.
  [[nodiscard]] Call head() const { return {op, thread, index, depth, time_ns, where}; }

  // The same in place, which allocates nothing.
  void take_head_of(const Call& other) {
    std::tie(op, thread, index, depth, time_ns, where) =
        std::tie(other.op, other.thread, other.index, other.depth, other.time_ns, other.where);
  }

  // Forgets the details of the call that it held before.
  void clear() {
    arguments.clear();
    group = {};
    untraced.clear();
    arguments_reread = false;
    results.clear();
    duration_ns = kUntimed;
    fell_back_to_cpu = false;
    raised = false;
    error.clear();
    freed.clear();
    memory.clear();
    live_results.clear();
  }
};

// Identifies a call within its recording.
struct CallId {
  ThreadId thread;
  uint64_t index = 0;

  static CallId of(const Call& call) { return {call.thread, call.index}; }
  // As reports print it, and as `at=` and `stop=` take it.
  [[nodiscard]] std::string text() const {
    return std::string(thread.name.text()) + std::to_string(index);
  }
  // The thread's name in such a text, and the number if there is one.
  static std::pair<std::string_view, std::optional<int64_t>> parts_of(std::string_view text);
  auto operator<=>(const CallId&) const = default;
};

// A call together with how it ended.
struct WholeCall {
  Call call;
  bool returned = false;
  int64_t end_ns = 0;  // when it was last known to be running, if it is untimed or never returned
};

}  // namespace simple_trace
