#include "trace/filter.h"

#include <algorithm>
#include <array>
#include <utility>

#include "trace/spelling.h"

namespace simple_trace {
namespace {

// A glob may leave out the overload, the namespace or both.
bool any_names(const std::vector<std::string>& globs, const Op& op) {
  return std::ranges::any_of(
      std::array{op.name.text(), op.name_without_overload()}, [&](auto name) {
        return any_matches(globs, name) || any_matches(globs, name.substr(name.rfind(':') + 1));
      });
}

// A glob may name an enclosing module, and may leave out the start of its path.
bool any_encloses(const std::vector<std::string>& globs, std::string_view path) {
  for (; !path.empty(); path = path.substr(0, std::max<ptrdiff_t>(0, path.rfind('.')))) {
    for (size_t start = 0; start < path.size();
         start = std::min(path.find('.', start), path.size()) + 1) {
      if (any_matches(globs, path.substr(start))) return true;
    }
  }
  return false;
}

template <class Judge>
bool remembered(std::vector<std::optional<bool>>& verdicts, size_t id, const Judge& judge) {
  if (id >= verdicts.size()) verdicts.resize(id + 1);
  if (!verdicts[id]) verdicts[id] = judge();
  return *verdicts[id];
}

}  // namespace

Filter::Filter(const Options& options)
    : options_(options),
      skips_views_(std::erase(options_.skip, "views") > 0),
      shows_everything_(options.op.empty() && options.skip.empty() && options.module.empty() &&
                        options.phase.empty() && options.depth == 0) {}

bool Filter::passes(const Call& call) {
  const Op& op = *call.op;
  const Symbol module = call.where.site->module;
  const auto judge_op = [&] {
    return !(skips_views_ && op.is(Op::kView | Op::kAllocation)) && !any_names(options_.skip, op) &&
           (options_.op.empty() || any_names(options_.op, op));
  };
  const auto judge_module = [&] {
    return options_.module.empty() || any_encloses(options_.module, module.text());
  };
  const auto judge_phase = [&] {
    return options_.phase.empty() || any_matches(options_.phase, call.where.phase_name());
  };
  return (options_.depth == 0 || std::cmp_less(call.depth, options_.depth)) &&
         remembered(by_op_, op.id, judge_op) && remembered(by_module_, module.id(), judge_module) &&
         remembered(by_phase_, static_cast<size_t>(call.where.phase), judge_phase);
}

bool includes_rank(const Options& options, int rank) {
  return options.rank.empty() || std::ranges::count(options.rank, std::max(rank, 0)) > 0;
}

}  // namespace simple_trace
