#include <spdlog/fmt/fmt.h>

#include <iostream>

#include "base/text.h"
#include "commands.h"
#include "rules/registry.h"

namespace simple_trace::cli {
namespace {

void print_page(const std::string& typed) {
  std::vector<std::string_view> names;
  for (const rules::RuleInfo* rule : rules::kCheck.rules) {
    if (rule->name == lowercase(trimmed(typed)))
      return void(std::cout << trimmed(rule->page) << '\n');
    names.push_back(rule->name);
  }
  throw std::invalid_argument(
      fmt::format("unknown rule {}; did you mean '{}'? simple-trace explain lists them all",
                  quote(typed), nearest(trimmed(typed), names)));
}

void print_all(bool with_pages) {
  if (with_pages) std::cout << "# Rules\n\nThis is the output of `simple-trace explain --all`.\n";
  for (const rules::RuleInfo* rule : rules::kCheck.rules) {
    const std::string_view page = trimmed(rule->page);
    const std::string_view summary = first_line(trimmed(page.substr(first_line(page).size())));
    std::cout << (with_pages ? fmt::format("\n{}\n", page)
                             : fmt::format("{:<19} {}\n", rule->name, summary));
  }
}

}  // namespace

Action declare_explain(CLI::App& command) {
  const CLI::Option* all = command.add_flag("--all")->description("print the pages of all rules");
  const CLI::Option* rule =
      command.add_option("RULE")->description("the rule whose page to print")->excludes("--all");
  return [rule, all] {
    *rule ? print_page(rule->as<std::string>()) : print_all(all->as<bool>());
    return Status::NothingFound;
  };
}

}  // namespace simple_trace::cli
