#pragma once

#include <deque>
#include <vector>

#include "diff/similarity.h"

namespace simple_trace::diff {

using Window = std::deque<Node>;

struct Match {
  size_t a;
  size_t b;
};

bool are_identical(const Node& a, const Node& b);

// Pairs the nodes of two runs that do the same work, in order, and sets Node::has_exact_match.
// `at_end` says that both runs stop where their windows do.
std::vector<Match> align(Window& a, Window& b, Tolerance tolerance, bool at_end);

}  // namespace simple_trace::diff
