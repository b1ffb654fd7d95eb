#include "report/headings.h"

#include "report/report.h"

namespace simple_trace {
namespace {

bool starts_with_digit(std::string_view text) {
  return text.find_first_of("0123456789") == 0;
}

}  // namespace

void find_headings(const Where& where, std::vector<Heading>& out) {
  using Kind = Heading::Kind;
  out.clear();
  if (!where.known()) return;
  if (where.has_step()) out.push_back({.kind = Kind::Step, .step = where.step});
  // A checkpoint recomputes in the middle of its layer's backward pass.
  const Phase phase = where.phase == Phase::Recompute ? Phase::Backward : where.phase;
  out.push_back({Kind::Phase, kPhaseNames[static_cast<size_t>(phase)]});
  const std::string_view path = where.site->module.text();
  if (path.empty()) {
    if (const auto label = label_text(where); !label.empty()) out.push_back({Kind::Label, label});
    return;
  }
  // A list such as "layers" is never called, so it shares the heading of its item: "layers.3".
  bool is_list = false;
  for (size_t dot = path.find('.'); dot < path.size() - 1; dot = path.find('.', dot + 1)) {
    const bool has_index = starts_with_digit(path.substr(dot + 1));
    if (!(is_list && has_index)) out.push_back({Kind::Module, path.substr(0, dot)});
    is_list = !has_index;
  }
  out.push_back({Kind::Module, path});
}

std::string_view name_below(std::string_view outer, std::string_view name) {
  if (name == outer) return "";
  if (!name.starts_with(outer) || name.substr(outer.size(), 1) != ".") return name;
  // A number alone would say little, so it keeps the word before it: "Sequential.0".
  const size_t dot = starts_with_digit(name.substr(outer.size() + 1))
                         ? outer.rfind('.', outer.find_last_not_of("0123456789."))
                         : outer.size();
  return name.substr(dot + 1);
}

}  // namespace simple_trace
