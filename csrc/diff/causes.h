#pragma once

#include "diff/comparison.h"
#include "diff/similarity.h"

namespace simple_trace::diff {

// Names the parameter that these values belong to, if any, and the calls that wrote them.
void name_parameter(const TensorState& a, const TensorState& b, Difference& difference);

// Why a pair's results differ, given that they inherit no earlier difference.
Difference find_cause(const Node& a, const Node& b, Tolerance tolerance);

// What a call that only one run made has done to the value that it was given, if anything.
std::shared_ptr<const Change> change_by(const Node& node, const Node::Result& result,
                                        Tolerance tolerance);

}  // namespace simple_trace::diff
