#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "event/call.h"
#include "report/headings.h"

namespace simple_trace::tree {

struct Entry;
using EntryPtr = std::shared_ptr<const Entry>;

// Hashes of what a reader would see of an op or a heading, apart from ids and statistics.
struct Hashes {
  uint64_t exact = 0;
  // Without what a loop's summary can list: numbers, and the shapes outside any module.
  uint64_t loose = 0;
  // The floats of an optimizer's ops, which `exact` leaves out because each step has others.
  uint64_t rates = 0;
};

// A complete op, or a complete heading, among those under one heading.
struct Entry {
  enum Trouble : uint8_t { kHasNan = 1, kHasInf = 2, kHasFailure = 4 };

  Hashes hashes{};
  unsigned troubles = 0;
  uint64_t ops = 1;

  // For an op.
  WholeCall whole{};
  std::vector<EntryPtr> nested{};
  uint64_t nested_left_out = 0;

  // For a heading, whose contents are not kept.
  std::optional<Heading> heading{};
  std::string original{};  // the earlier heading that had the same ops
  bool has_other_rates = false;
  EntryPtr first_op{};
  EntryPtr input{};   // its first op that reads an activation
  EntryPtr output{};  // its last op that returns a tensor

  // Sets the hashes and the troubles of an op.
  void finish_op();
  // Puts it under a name. Loops ignore the digits in that, so "layers.2" repeats "layers.1".
  void add_name(std::string_view name);
};

}  // namespace simple_trace::tree
