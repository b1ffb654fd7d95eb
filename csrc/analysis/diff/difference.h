#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/diff/node.h"

namespace simple_trace::analysis::diff {

// A place where the runs part, and not merely one that inherits from such a place.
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

// A pair of results further apart than all before.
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
