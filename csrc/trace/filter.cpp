#include "trace/filter.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace simple_trace {
namespace {

bool any_matches(const std::vector<std::string>& globs, std::string_view text) {
  const std::string terminated(text);
  return std::ranges::any_of(globs, [&](const std::string& glob) {
    return fnmatch(glob.c_str(), terminated.c_str(), 0) == 0;
  });
}

// A glob may leave out the overload, the namespace or both.
bool any_names(const std::vector<std::string>& globs, const Op& op) {
  return std::ranges::any_of(
      std::array{op.name.text(), op.name_without_overload()}, [&](auto name) {
        return any_matches(globs, name) || any_matches(globs, name.substr(name.rfind(':') + 1));
      });
}

}  // namespace

Filter::Filter(const Options& options)
    : wanted_ops_(options.op),
      skipped_ops_(options.skip),
      skips_views_(std::erase(skipped_ops_, "views") > 0),
      depth_(options.depth),
      shows_everything_(options.op.empty() && options.skip.empty() && options.depth == 0) {}

bool Filter::passes(const Call& call) {
  if (depth_ != 0 && call.depth >= depth_) return false;
  if (call.op->id >= verdict_by_op_.size()) verdict_by_op_.resize(call.op->id + 1);
  std::optional<bool>& verdict = verdict_by_op_[call.op->id];
  if (!verdict) verdict = judge(*call.op);
  return *verdict;
}

bool Filter::judge(const Op& op) const {
  if (skips_views_ && op.is(Op::kView | Op::kAllocation)) return false;
  return !any_names(skipped_ops_, op) && (wanted_ops_.empty() || any_names(wanted_ops_, op));
}

}  // namespace simple_trace
