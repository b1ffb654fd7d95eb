#include "diff.h"

#include <memory>

#include "analysis/diff/compare.h"
#include "commands.h"
#include "progress.h"

namespace simple_trace::cli {
namespace {

struct DiffArguments {
  std::string a;
  std::string b;
  double rtol = 0;
  bool json = false;
};

Status print_diff(const DiffArguments& arguments) {
  const auto report = compare_recordings(arguments.a, arguments.b, arguments.rtol);
  std::cout << (arguments.json ? report.json() : report.text());
  return report.comparison.first ? Status::Finding : Status::NothingFound;
}

}  // namespace

void declare_rtol(CLI::App& command, double& rtol) {
  const auto check = [](const std::string& text) {
    const double number = std::strtod(text.c_str(), nullptr);
    return number >= 0 && number <= 2 ? "" : "give a relative distance from 0 to 2, such as 0.05";
  };
  command.add_option("--rtol", rtol, "ignore relative distances up to this (default: exact)")
      ->check(check);
}

analysis::diff::DiffReport compare_recordings(const std::string& a, const std::string& b,
                                              double rtol) {
  recording::Reader left(a);
  recording::Reader right(b);
  Progress progress(left);
  Progress only_warnings(right);
  progress.warns_of_gaps = only_warnings.warns_of_gaps = false;
  return {analysis::diff::compare(left, right, rtol, [&] { progress.tick(); }), a, b, rtol};
}

Action declare_diff(CLI::App& command) {
  auto arguments = std::make_shared<DiffArguments>();
  command.add_option("A", arguments->a, "a recording with hashes")->required();
  command.add_option("B", arguments->b, "another run's, or another rank's")->required();
  declare_rtol(command, arguments->rtol);
  command.add_flag("--json", arguments->json, "print JSON");
  return [arguments] { return print_diff(*arguments); };
}

}  // namespace simple_trace::cli
