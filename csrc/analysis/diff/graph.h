#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "event/call.h"

// A run as the diff sees it: a graph of the calls that compute, and the values between them.
namespace simple_trace::analysis::diff {

// The most telling kind of data that both recordings hold.
enum class Evidence : uint8_t { Ops, Structure, Summaries, Hashes };

struct Datum;
struct Lead;
using DatumPtr = std::shared_ptr<Datum>;

// A call that only one run made, and that changed a value.
struct Change {
  CallId call;
  bool in_place = false;
  bool mild = false;  // a view or a cast, which a later change takes the blame from
  DatumPtr before;    // the last value that the runs shared
};

// What has become known of a value, once the call that made it was compared.
struct History {
  std::vector<std::shared_ptr<Lead>> leads;  // the earlier differences that it stems from
  std::shared_ptr<const Change> change;
};

// The value of a tensor or a number at one time.
struct Datum {
  enum class Source : uint8_t { Outside, Computed, Received };

  uint64_t fingerprint = 0;
  bool known = false;  // otherwise unequal fingerprints prove nothing
  bool floating = false;
  bool trainable = false;
  bool uninitialised = false;  // in part, perhaps
  Source source = Source::Outside;
  int64_t size = 0;
  uint64_t geometry = 0;  // equal for the same elements of a storage in the same order
  // A hash of the counts of NaN and Inf, and the norm. Both are known only if there is a summary.
  uint64_t non_finite = 0;
  double norm = -1;
  std::optional<values::Sketch> sketch;
  DatumPtr whole;  // for a view, the storage's contents
  History history;
};

struct Node {
  struct Result {
    DatumPtr datum;
    bool in_place = false;
    DatumPtr replaced{};  // the storage's contents before a write
    DatumPtr contents{};  // and after it, if the write was to a part
  };

  CallId id;
  const Op* op = nullptr;
  const Site* site = nullptr;
  int64_t step = 0;
  Phase phase = Phase::Unknown;
  bool reads = false;  // it hands values to the program, or raises
  bool draws_random_numbers = false;
  bool has_twin = false;   // the other run has the same op with the same results nearby
  uint64_t name = 0;       // of the op, the same for its overloads and its in-place form
  uint64_t arguments = 0;  // those that are no tensors
  uint64_t shapes = 0;
  uint64_t values = 0;
  std::vector<DatumPtr> inputs;
  std::vector<Result> results;

  [[nodiscard]] bool is_view() const {
    return op->is(Op::kView) && !op->is(Op::kBringsData) && !reads;
  }
};

constexpr uint64_t combine(uint64_t hash, uint64_t word) {
  return mix(hash + values::kPositionStep) ^ word;
}

// A pair of calls whose results differ for a reason of their own, and not because of an earlier
// one.
struct Difference {
  enum class Kind : uint8_t {
    Data,  // an input that no op made
    Weights,
    Received,     // from another rank
    OtherTensor,  // an input that both runs have, but only one passed here
    Random,
    Argument,
    Overwritten,  // an input, in place, in one run only
    OtherOp,
    Amplified,  // its inputs were within the tolerance
    SameCall,
    Unknown,  // its inputs have no recorded values
    Uninitialised,
    Collective,
    Unrelated,
  };

  Kind kind = Kind::SameCall;
  CallId a;
  CallId b;
  std::optional<bool> equal_inputs{};
  std::optional<size_t> input{};  // the tensor that differs, among those that the op reads
  bool only_a = false;            // the op in a is one that b did not run, and the reverse
  bool only_b = false;
  std::optional<double> distance{};
  bool minor = false;  // one number, from inputs within the tolerance
  uint64_t serial = 0;
};

// A pair of results that are further apart than any pair before them.
struct Rise {
  const Op* op;
  const Site* site;
  int64_t step;
  Phase phase;
  double distance;
};

struct Comparison {
  std::optional<Difference> first;
  std::optional<Difference> first_healed;
  uint64_t healed = 0;
  uint64_t pairs = 0;
  uint64_t alike = 0;  // pairs with the same values, or the same op in the same shape or line
  uint64_t only_a = 0;
  uint64_t only_b = 0;
  std::vector<Rise> growth;
  std::vector<std::string> notes;
  bool has_gaps = false;  // some results have no figures, or a rank is missing; the notes say which
  size_t ranks_compared = 0;  // if only the collectives of one job's ranks were
};

}  // namespace simple_trace::analysis::diff
