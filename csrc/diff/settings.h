#pragma once

#include <array>
#include <string>
#include <vector>

#include "diff/graph.h"

// Where one run has a fused op and the other has several plain ones, their arguments cannot be
// compared one by one. Their random draws, masks and constants can.
namespace simple_trace::diff {

// `called` is the top-level op around the call. The node must have its inputs.
SettingList settings_of(const Call& call, const Op& called, const Node& node);
bool have_other_constants(const Node& a, const Node& b);
void add_new(SettingList& settings, const SettingList& more);
// Those of the node, and of the calls that lead up to it and that only its run made.
std::shared_ptr<const SettingList> settings_up_to(const Node& node);
// A clause for each setting that only one run has, such as "only b has eps=1e-06 (aten::add)".
std::vector<std::string> one_sided_settings(const std::array<SettingList, 2>& settings);

}  // namespace simple_trace::diff
