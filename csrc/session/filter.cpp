#include "session/filter.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "session/options.h"

namespace simple_trace {
namespace {

// The glob, and what it means if it is spelt as in Python: torch.ops.aten.mm.default, F.relu.
std::vector<std::string> readings_of(const std::string& glob) {
  std::string_view rest = glob;
  for (const std::string_view start :
       {"torch.", "ops.", "nn.", "functional.", "F.", "Tensor.", "_C._nn."}) {
    if (rest.starts_with(start)) rest.remove_prefix(start.size());
  }
  std::vector<std::string> readings{glob, std::string(rest)};
  const size_t dot = rest.find_first_of(".:*?[");
  if (dot != std::string_view::npos && rest[dot] == '.')
    readings.push_back(fmt::format("{}::{}", rest.substr(0, dot), rest.substr(dot + 1)));
  return readings;
}

// A glob may leave out the overload, the namespace or both.
bool names(const std::string& glob, const Op& op) {
  const std::vector<std::string> readings = readings_of(glob);
  std::vector<std::string> spellings{std::string(op.name.text()),
                                     std::string(op.name_without_overload())};
  if (glob.ends_with(".default") && spellings[0] == spellings[1]) spellings[1] += ".default";
  return std::ranges::any_of(spellings, [&](std::string_view name) {
    return any_matches(readings, name) || any_matches(readings, name.substr(name.rfind(':') + 1));
  });
}

// A glob may name an enclosing module, and may leave out the start of its path.
bool encloses(const std::string& glob, std::string_view path) {
  for (; !path.empty(); path = path.substr(0, std::max<ptrdiff_t>(0, path.rfind('.')))) {
    for (size_t start = 0; start < path.size();
         start = std::min(path.find('.', start), path.size()) + 1) {
      if (any_matches({glob}, path.substr(start))) return true;
    }
  }
  return false;
}

// It does not stop at the first match, so that every glob that matches is marked.
template <class Matches>
bool any_of(std::deque<Globs::Glob>& globs, const Matches& matches) {
  bool any = false;
  for (Globs::Glob& glob : globs) {
    if (matches(glob.text)) glob.matched = any = true;
  }
  return any;
}

template <class Judge>
bool remembered(std::vector<std::optional<bool>>& verdicts, size_t id, const Judge& judge) {
  if (id >= verdicts.size()) verdicts.resize(id + 1);
  if (!verdicts[id]) verdicts[id] = judge();
  return *verdicts[id];
}

}  // namespace

Globs::Globs(const Options& options) : depth_(options.depth) {
  // A tree shows nested ops only on request, and naming an op is one.
  if (is_tree(options) && depth_ == 0 && options.op.empty()) depth_ = 1;
  const auto add = [](std::deque<Glob>& globs, std::string_view option, const std::string& text) {
    Glob& glob = globs.emplace_back();
    glob.option = option;
    glob.text = text;
  };
  for (const std::string& text : options.op) add(op_, "op", text);
  for (const std::string& text : options.module) add(module_, "module", text);
  for (const std::string& text : options.phase) add(phase_, "phase", text);
  for (const std::string& text : options.skip) {
    skips_views_ |= text == "views";
    if (text != "views") add(skip_, "skip", text);
  }
}

std::vector<std::string> Globs::complaints(std::string_view among) const {
  std::vector<std::string> all;
  if (!any_seen_) return all;
  bool is_explained = any_shown_;
  for (const auto* globs : {&op_, &skip_, &module_, &phase_}) {
    for (const Glob& glob : *globs) {
      if (glob.matched) continue;
      all.push_back(fmt::format("{}={} matched nothing {}", glob.option, quote(glob.text), among));
      is_explained |= globs != &skip_;
    }
  }
  if (!is_explained) all.push_back(fmt::format("the filters together matched nothing {}", among));
  return all;
}

Filter::Filter(Globs& globs)
    : globs_(globs),
      shows_everything_(globs.op_.empty() && globs.skip_.empty() && globs.module_.empty() &&
                        globs.phase_.empty() && !globs.skips_views_ && globs.depth_ == 0) {}

bool Filter::passes(const Call& call) {
  const Op& op = *call.op;
  const Symbol module = call.where.site->module;
  const bool op_passes = remembered(by_op_, op.id, [&] {
    globs_.any_seen_ = true;
    const auto names_op = [&](const std::string& glob) { return names(glob, op); };
    const bool skipped = any_of(globs_.skip_, names_op) ||
                         (globs_.skips_views_ && op.is(Op::kView | Op::kAllocation));
    return (globs_.op_.empty() || any_of(globs_.op_, names_op)) && !skipped;
  });
  const bool module_passes = globs_.module_.empty() || remembered(by_module_, module.id(), [&] {
                               return any_of(globs_.module_, [&](const auto& glob) {
                                 return encloses(glob, module.text());
                               });
                             });
  const bool phase_passes =
      globs_.phase_.empty() || remembered(by_phase_, static_cast<size_t>(call.where.phase), [&] {
        return any_of(globs_.phase_, [&](const auto& glob) {
          return any_matches({glob}, call.where.phase_name());
        });
      });
  const bool shown = op_passes && module_passes && phase_passes &&
                     (globs_.depth_ == 0 || std::cmp_less(call.depth, globs_.depth_));
  if (shown && !std::exchange(has_shown_, true)) globs_.any_shown_ = true;
  return shown;
}

bool includes_rank(const Options& options, int rank) {
  return options.rank.empty() || std::ranges::count(options.rank, std::max(rank, 0)) > 0;
}

}  // namespace simple_trace
