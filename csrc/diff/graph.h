#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "event/call.h"

// A run as the diff sees it: a graph of the calls that compute, and the values between them.
namespace simple_trace::diff {

// The most precise kind of data that both recordings hold.
// With Sketches, both runs have hashes, but of different definitions.
enum class Evidence : uint8_t { Ops, Structure, Summaries, Sketches, Hashes };

// Scores are masked with numbers at least this far below zero.
inline constexpr double kMaskedScore = -9000;

constexpr uint64_t combine(uint64_t hash, uint64_t word) {
  return mix(hash + stats::kPositionStep) ^ word;
}

struct TensorState;
struct Divergence;
struct RootCause;
struct Lineage;
using StatePtr = std::shared_ptr<TensorState>;

// Enough of a call to name it in a sentence.
struct Producer {
  const Op* op = nullptr;  // null if no traced op made the value
  const Site* site = nullptr;
  CallId id{};
  int64_t step = 0;
  Phase phase = Phase::Unknown;
  Counting counting = Counting::Given;
  Symbol label{};

  [[nodiscard]] Where where() const {
    return {.phase = phase, .step = step, .site = site, .label = label, .counting = counting};
  }
};

// A random draw, a mask or a constant, whether one fused op applies it or several plain ones.
struct Setting {
  enum class Kind : uint8_t { Draw, Mask, Number };

  Kind kind;
  Symbol name;
  double number;
  const Op* op;  // the one that the program called
  const Site* site;
};
using SettingList = std::vector<Setting>;

// A call that only one run made, and that changed a value.
struct Change {
  CallId call;
  uint64_t name = 0;  // see Node::name
  bool in_place = false;
  bool is_view_or_cast = false;  // that does not round; a later change is blamed instead
  StatePtr before;               // the last value that the runs shared
  StatePtr stored_before;        // what that value's storage held
};

// What has become known of a value, once the call that made it was compared.
struct History {
  enum class Status : uint8_t {
    Unknown,
    Agrees,
    Differs,
    Deferred,  // it agrees, and has left the decision on its divergences to a later result
  };

  std::vector<std::shared_ptr<Divergence>> divergences{};  // that it stems from
  // A cause that was excused on the way, but only by being diluted to within the tolerance.
  std::shared_ptr<RootCause> suspect{};
  std::shared_ptr<const Change> change{};
  std::shared_ptr<const SettingList> settings{};  // of the calls on the way that only this run made
  uint64_t pair = 0;   // the same for its counterpart, or 0 if it has none
  float distance = 0;  // from that, or 0 if it is not known or does not matter
  Status status = Status::Unknown;
};

// The value of a tensor or a number at one time.
struct TensorState {
  enum class Source : uint8_t { Outside, Computed, Received };

  uint64_t fingerprint = 0;
  bool known = false;  // otherwise unequal fingerprints prove nothing
  bool floating = false;
  bool counts = false;  // it holds indices, counts or truth values, which have no rounding error
  bool trainable = false;
  bool uninitialised = false;  // in part, perhaps
  bool has_nan = false;
  bool only_nan = false;
  bool has_inf = false;
  bool used = false;        // by a call that has been read
  bool in_graph = false;    // so autograd may be what keeps it alive
  bool is_matched = false;  // the other run computes it too, although not by a paired call
  bool is_contiguous = false;
  bool stems_from_module = false;
  Source source = Source::Outside;
  Symbol dtype;
  Symbol parameter;  // see TensorInfo
  Symbol role;
  uint64_t serial = 0;  // it rises through the run, and is 0 unless a traced op wrote the value
  int64_t size = 0;
  int64_t row_length = 0;
  uint64_t shape = 0;  // a hash
  uint64_t order = 0;  // see BaseLayout::order_within()
  // A hash of the counts of NaN and Inf, and the rest of the summary. The norm is -1 without one.
  uint64_t non_finite = 0;
  double norm = -1;
  float min = 0;
  float max = 0;
  float mean = 0;
  // If it is only the rounding error left by terms that cancel, the size of those terms.
  float cancelled = 0;
  std::optional<stats::Sketch> sketch;
  std::shared_ptr<const stats::Rows> rows;  // only until its node has been looked at
  StatePtr whole;                           // for a view, the storage's contents
  Producer producer;                        // of a view, it is that of the contents
  History history;
  std::shared_ptr<const Lineage> lineage;  // only if the runs are compared by their rows

  // For a view, the contents of its storage, and otherwise the value itself.
  [[nodiscard]] const TensorState& stored() const { return whole ? *whole : *this; }
  TensorState& stored() { return whole ? *whole : *this; }
  // A view has no sketch, and on an accelerator no statistics at all. A view of a file's bytes
  // has nothing in common with its storage.
  [[nodiscard]] const TensorState& sketched() const {
    return sketch || stored().dtype != dtype ? *this : stored();
  }
  [[nodiscard]] bool is_weight() const { return !parameter.empty() && role.empty(); }
  [[nodiscard]] double typical_number() const {
    return norm / std::sqrt(static_cast<double>(size));
  }
};

struct Node : Producer {
  struct Part {
    StatePtr contents;     // of the whole storage, after the write
    StatePtr overwritten;  // the view of that part, if the program took one
    uint64_t order;        // see TensorState::order
    uint64_t region;       // equal for writes to the same part
  };
  struct Result {
    StatePtr state;
    bool in_place = false;
    StatePtr replaced{};           // the storage's contents before a write
    std::unique_ptr<Part> part{};  // if the write was to a part of it

    // What the storage holds now.
    [[nodiscard]] const StatePtr& contents() const { return part ? part->contents : state; }
  };

  Symbol weight;       // the last parameter among its inputs
  Symbol device;       // of its first result
  int32_t item = 0;    // of a foreach op
  bool reads = false;  // it hands values to the program, or raises
  bool raised = false;
  bool draws_random_numbers = false;
  bool has_exact_match = false;  // the other run has the same op with the same results nearby
  uint64_t name = 0;             // of the op, the same for its overloads and its in-place form
  uint64_t line = 0;             // the same for two checkouts of a program, whose folders differ
  uint64_t arguments = 0;        // those that are no tensors
  uint64_t shapes = 0;
  uint64_t values = 0;
  std::vector<StatePtr> inputs;
  std::vector<Result> results;
  SettingList settings;

  [[nodiscard]] bool is_view() const {
    return op->is(Op::kView) && !op->is(Op::kBringsData) && !reads;
  }
  [[nodiscard]] bool has_input_from_module() const {
    return std::ranges::any_of(
        inputs, [](const StatePtr& input) { return input->stored().stems_from_module; });
  }
  [[nodiscard]] Producer producer() const { return *this; }
  // Equal for calls of one op by one module in one phase, and for source() also from one line.
  [[nodiscard]] uint64_t work() const {
    // A layer's two gradients come from one op and line, but only one is computed from its weight.
    const bool is_input_gradient = phase == Phase::Backward && !weight.empty();
    return combine(combine(name + (is_input_gradient ? 1 : 0), site->module.id()),
                   static_cast<uint64_t>(phase));
  }
  [[nodiscard]] uint64_t source() const { return combine(work(), line); }
};

// What a run's storages hold when tracing ends or pauses.
struct LiveTensors {
  std::vector<StatePtr> contents{};  // oldest first
  bool are_alive = false;  // otherwise the recording does not say whether they had been freed
  // The last tensor that a call of the program returned, which may be a view.
  struct Returned {
    CallId call{};
    double size = 0;
    uint64_t shape = 0;  // a hash of the extents other than 1
  } returned{};
};

}  // namespace simple_trace::diff
