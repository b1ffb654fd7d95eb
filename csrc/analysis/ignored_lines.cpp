#include "analysis/ignored_lines.h"

#include <algorithm>
#include <filesystem>
#include <stdexcept>

#include "base/text.h"

namespace simple_trace::analysis {

std::string IgnoredLines::pattern_for(std::string_view typed) {
  const size_t colon = typed.rfind(':');
  const std::string_view file = trimmed(typed.substr(0, colon));
  const std::string_view line =
      colon != std::string_view::npos ? trimmed(typed.substr(colon + 1)) : "*";
  if (file.empty() || line.empty() ||
      line.find_first_not_of("0123456789*?[]!-") != std::string_view::npos ||
      (line.find('-') != std::string_view::npos && line.find('[') == std::string_view::npos)) {
    throw std::invalid_argument(
        "ignore takes a file and one line, as in train.py:12 or metrics/*.py:*");
  }
  return std::string(file).append(":").append(line);
}

IgnoredLines::IgnoredLines(const std::vector<std::string>& typed) {
  for (const std::string& one : typed) {
    const std::string pattern = with_home(pattern_for(one));
    // The folders above the file may be left out.
    globs_.push_back(pattern);
    globs_.push_back("*/" + pattern.substr(pattern.starts_with("./") ? 2 : 0));
  }
}

bool IgnoredLines::covers(const Where& where) const {
  if (globs_.empty()) return false;
  const auto names = [this](Symbol file, int line) {
    return !file.empty() &&
           any_matches(globs_, std::string(file.text()) + ":" + std::to_string(line));
  };
  const Site& site = *where.site;
  return names(site.file, site.line) || names(site.caller_file, site.caller_line) ||
         names(where.forward->file, where.forward->line);
}

std::string IgnoredLines::value_for(const Where& where) {
  const Site& site = *where.site;
  if (site.file.empty()) return "";
  std::string name = std::filesystem::path(site.file.text()).filename();
  // A ? stands for each letter that a glob, the syntax of options or a shell would act on.
  constexpr std::string_view kSpecial = " ,;=\"'\\*[]<>()$&|#`";
  std::ranges::replace_if(
      name, [&](char letter) { return kSpecial.find(letter) != std::string_view::npos; }, '?');
  return name + ":" + std::to_string(site.line);
}

}  // namespace simple_trace::analysis
