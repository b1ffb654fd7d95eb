#pragma once

#include <span>
#include <string>
#include <vector>

#include "event/where.h"

namespace simple_trace {

// One of the levels under which the tree, the page and the timeline put an op.
struct Heading {
  enum class Kind : uint8_t { Step, Phase, Label, Module };

  Kind kind;
  std::string_view name{};  // a module's whole path; empty for a step
  int64_t step = 0;

  [[nodiscard]] std::string title() const {
    return kind == Kind::Step ? "step " + std::to_string(step) : std::string(name);
  }
  bool operator==(const Heading&) const = default;
};

// Makes `out` the headings of an op at this location, outermost first.
void find_headings(const Where& where, std::vector<Heading>& out);

// What is left of a module's or a parameter's name below the module `outer`.
std::string_view name_below(std::string_view outer, std::string_view name);

}  // namespace simple_trace
