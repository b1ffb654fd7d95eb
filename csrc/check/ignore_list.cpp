#include "check/ignore_list.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <filesystem>
#include <stdexcept>

#include "base/escaping.h"
#include "base/text.h"
#include "check/rule.h"

namespace simple_trace::rules {
namespace {

std::vector<std::string> globs_for(std::string_view place) {
  const size_t colon = place.rfind(':');
  const std::string_view file = trimmed(place.substr(0, colon));
  const std::string_view line =
      colon != std::string_view::npos ? trimmed(place.substr(colon + 1)) : "*";
  if (file.empty() || line.empty() ||
      line.find_first_not_of("0123456789*?[]!-") != std::string_view::npos ||
      (line.find('-') != std::string_view::npos && line.find('[') == std::string_view::npos)) {
    throw std::invalid_argument(
        "ignore takes a rule, a file and one line, or both, as in spike, train.py:12 or "
        "nan:metrics/*.py:*; simple-trace explain lists the rules");
  }
  const std::string glob = with_home(fmt::format("{}:{}", file, line));
  // The folders above the file may be left out.
  return {glob, "*/" + glob.substr(glob.starts_with("./") ? 2 : 0)};
}

}  // namespace

IgnoreList::IgnoreList(const std::vector<std::string>& typed,
                       std::span<const RuleInfo* const> rules) {
  for (const std::string_view one : typed) {
    Entry& entry = entries_.emplace_back();
    entry.typed = one;
    const size_t colon = one.find(':');
    const auto rule =
        std::ranges::find(rules, lowercase(trimmed(one.substr(0, colon))), &RuleInfo::name);
    if (rule != rules.end()) entry.rule = (*rule)->name;
    if (entry.rule.empty() || colon != std::string_view::npos)
      entry.globs = globs_for(one.substr(entry.rule.empty() ? 0 : colon + 1));
  }
}

bool IgnoreList::covers(std::string_view rule, const Where& where) const {
  bool is_covered = false;
  for (const Entry& entry : entries_) {
    const auto names = [&](Symbol file, int line) {
      return !file.empty() && any_matches(entry.globs, fmt::format("{}:{}", file.text(), line));
    };
    const Site& site = *where.site;
    if ((entry.rule.empty() || entry.rule == rule) &&
        (entry.globs.empty() || names(site.file, site.line) ||
         names(site.caller_file, site.caller_line) ||
         names(where.forward->file, where.forward->line))) {
      is_covered = entry.has_matched = true;
    }
  }
  return is_covered;
}

bool IgnoreList::has_matched(std::string_view typed) const {
  return std::ranges::any_of(
      entries_, [&](const Entry& entry) { return entry.typed == typed && entry.has_matched; });
}

std::string IgnoreList::complaint_about(std::string_view unmatched) {
  return fmt::format("ignore={} matched no finding", escaped(trimmed(unmatched)));
}

std::string IgnoreList::value_for(const Where& where) {
  const Site& site = *where.site;
  if (site.file.empty()) return "";
  std::string name = std::filesystem::path(site.file.text()).filename();
  // A ? stands for each letter that a glob, the syntax of options or a shell would act on.
  constexpr std::string_view kSpecial = " ,;=\"'\\*[]<>()$&|#`";
  std::ranges::replace_if(
      name, [&](char letter) { return kSpecial.find(letter) != std::string_view::npos; }, '?');
  return name + ":" + std::to_string(site.line);
}

}  // namespace simple_trace::rules
