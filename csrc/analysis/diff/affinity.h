#pragma once

#include "analysis/diff/tolerance.h"

// Whether a node of one run and a node of the other stand for the same work.
namespace simple_trace::analysis::diff {

// The same op with the same shapes, from the same line.
bool are_same_place(const Node& a, const Node& b);
// Whether two nodes with the same op and shapes may be paired without weighing others.
bool may_anchor(const Node& a, const Node& b);
// 0 if they cannot be paired. `last` says that each is the last of its run.
int affinity(const Node& a, const Node& b, Tolerance tolerance, bool last);
// Whether any result of one is as good as any of the other, which is all a fused kernel can offer.
bool share_a_result(const Node& a, const Node& b, Tolerance tolerance);

}  // namespace simple_trace::analysis::diff
