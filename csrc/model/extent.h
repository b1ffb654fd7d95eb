#pragma once

#include <cstdint>
#include <string>

#include "base/coverage.h"
#include "event/call.h"

namespace simple_trace::model {

// How much of a run a verdict covers, and which kinds of work in it no rule can see into.
class Extent {
 public:
  void add(const Call& call);
  void add(const Extent& other);

  // "Checked 1200 calls in steps 0 to 14."
  [[nodiscard]] std::string text(size_t recordings) const;
  void add_blind_spots_to(Coverage& coverage) const;

 private:
  uint64_t calls_ = 0;
  int64_t first_step_ = INT64_MAX;
  int64_t last_step_ = -1;
  bool has_compiled_code_ = false;
  bool has_replays_ = false;
  bool has_other_layouts_ = false;
};

}  // namespace simple_trace::model
