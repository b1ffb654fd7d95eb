#pragma once

#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/coverage.h"
#include "diff/graph.h"
#include "diff/rounding.h"
#include "diff/similarity.h"

// What a comparison of two runs comes to. Arrays of two have run a first.
namespace simple_trace::diff {

// A pair of calls whose results differ, and not because of an earlier difference.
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
    Raised,      // in one run only, which ends there
    OtherShape,  // the runs end with the same values in different shapes
    OtherPlace,  // the same values were written to another part of a tensor
    Amplified,   // its inputs were within the tolerance
    SameCall,
    Unknown,  // its inputs have no recorded values
    Uninitialised,
    Rows,         // in runs of different shapes, it made rows that the other run lacks
    Padding,      // in such runs, it mixed padding into real values
    Order,        // in such runs, it made the same rows in another order
    Totals,       // in such runs, all its results together differ
    FinalResult,  // in such runs, no earlier op could be blamed
    Collective,
    Unrelated,
  };
  // A parameter, or its gradient or optimizer state, whose values differ.
  struct Parameter {
    Symbol name;
    Symbol role;
    std::array<Producer, 2> writers;
  };
  // The integers from which a call's input was computed, such as positions.
  struct Indices {
    size_t side;
    Producer producer;
    double min;
    double max;
  };

  Kind kind = Kind::SameCall;
  CallId a;
  CallId b;
  Producer pair{};  // the call of run a at which the results first differed
  std::optional<bool> equal_inputs{};
  std::optional<size_t> input{};  // the tensor that differs, among those that the op reads
  bool only_a = false;            // the op in a is one that b did not run, and the reverse
  bool only_b = false;
  std::optional<double> distance{};
  bool minor = false;              // one number, from inputs within the tolerance
  bool borderline = false;         // so near the tolerance that it may be rounding
  bool has_healed = false;         // in its own pass, but a cache or autograd kept its values
  bool permuted = false;           // the same numbers in another order
  bool other_size = false;         // of the results
  bool by_gradient = false;        // the rows that differ are those of the call's backward op
  bool ends_run = false;           // the run that lacks the op has nothing in its place
  std::array<int64_t, 2> items{};  // see Node::item
  uint64_t work = 0;               // see Node::work()
  uint64_t serial = 0;
  std::optional<Parameter> parameter{};
  std::optional<std::array<Producer, 2>> makers{};  // of the tensors, if another one was passed
  std::optional<Indices> indices{};
  std::optional<std::pair<size_t, Producer>> last_agreement{};  // the run, and its call
  std::array<SettingList, 2> settings{};  // of the ops that do this work in each run

  // Lower for the likelier cause.
  [[nodiscard]] auto rank() const {
    return std::tuple(kind == Kind::Uninitialised, minor, borderline,
                      has_healed || kind == Kind::Amplified, serial);
  }
};

using DiffKind = Difference::Kind;

// A pair of results that are further apart than any pair before them.
struct Rise {
  Producer call;
  double distance;
};

// How far the output of one call of a module is from its counterpart.
struct ModuleDistance {
  Symbol module;
  Symbol other_module;  // in the other run, if its path is another
  std::optional<int64_t> step;
  std::optional<double> distance;
};

// Why an op's results were not compared.
enum class Omission : uint8_t { NoCounterpart, NoValues, Nan, Uninitialised, TooManyRows, kCount };

struct Comparison {
  std::optional<Difference> first;
  std::optional<Difference> other_weights;  // see NamedWeights
  std::optional<Difference> first_healed;
  uint64_t healed = 0;
  std::optional<bool> final_results_differ;  // empty if none could be compared
  uint64_t pairs = 0;
  uint64_t alike = 0;  // pairs with the same values, or the same op in the same shape or line
  uint64_t only_a = 0;
  uint64_t only_b = 0;
  std::array<uint64_t, static_cast<size_t>(Omission::kCount)> not_compared{};
  std::vector<Rise> growth;
  std::vector<ModuleDistance> modules;
  std::vector<std::string> notes;
  Evidence evidence = Evidence::Hashes;
  Tolerance tolerance;
  // The tolerances that the runs' dtypes and devices call for, in order and by rows.
  Rounding rounding_of_types;
  Rounding rounding_of_shapes;
  bool by_rows = false;
  bool is_resumed = false;
  bool have_met = false;  // both runs have computed some tensor alike
  bool has_compared_values = false;
  // If it is not empty, finding no difference does not show that the runs agree, for this reason.
  std::string doubt;
  Coverage coverage;          // it holds whether or not a difference was found
  size_t ranks_compared = 0;  // if only the collectives of one job's ranks were

  void omit(Omission why, uint64_t ops = 1) { not_compared[static_cast<size_t>(why)] += ops; }
  void note_final_result(bool differs) {
    final_results_differ = differs || final_results_differ.value_or(false);
  }
  // The first reason is kept.
  void cast_doubt(std::string_view reason) {
    if (doubt.empty()) doubt = reason;
  }
  // The coverage, with the doubt if that matters.
  [[nodiscard]] Coverage account() const {
    Coverage all = coverage;
    if (!first && !doubt.empty()) all.lose(doubt);
    return all;
  }
};

inline constexpr std::string_view kEndsInNan =
    "both runs end in NaN, and two NaNs are no agreement: find its origin with simple-trace nan";

}  // namespace simple_trace::diff
