#include "diff.h"

#include <spdlog/fmt/fmt.h>

#include <memory>

#include "commands.h"
#include "diff/compare.h"
#include "diff/node_stream.h"
#include "progress.h"

namespace simple_trace::cli {
namespace {

using diff::CompareOptions;
using diff::Comparison;
using diff::Difference;
using diff::DiffReport;
using recording::Job;

struct DiffArguments {
  std::string a;
  std::string b;
  std::optional<double> rtol;
  std::string by;
  bool json = false;
  bool strict = false;
};

DiffReport compare_recordings(const std::filesystem::path& a, const std::filesystem::path& b,
                              CompareOptions options) {
  while (true) {
    recording::Reader left(a, diff::reading_options());
    recording::Reader right(b, diff::reading_options());
    Progress progress(left);
    Progress only_warnings(right);
    progress.warns_of_gaps = only_warnings.warns_of_gaps = false;
    options.tick = [&] { progress.tick(); };
    Comparison comparison = diff::compare(left, right, options);
    if (!needs_larger_tolerance(options, comparison)) return {std::move(comparison), a, b};
    options.chosen = comparison.rounding_of_types;
    options.may_be_resumed = comparison.is_resumed;
    progress.warns = only_warnings.warns = false;
  }
}

// A rank that only received different values was not the first to differ, whatever its step.
auto blame_order_of(const DiffReport& report) {
  const std::optional<Difference>& first = report.comparison.first;
  if (!first) return std::tuple(true, report.comparison.doubt.empty(), int64_t{0}, uint64_t{0});
  const Call& call = report.sides[0].whole.call;
  return std::tuple(false, first->kind == Difference::Kind::Received, call.where.step, call.index);
}

void add_notes(const Job& job, std::string_view which_run, Comparison& comparison) {
  Job compared = job;
  // Whoever names one rank's file compares that rank alone.
  if (!job.from_folder) compared.missing_ranks.clear();
  comparison.coverage.add(compared.coverage());
  for (const std::string& note : job.notes)
    comparison.notes.push_back(std::string(which_run) + note);
  if (const size_t helpers = job.members.size() - job.mains().size(); helpers > 0) {
    comparison.coverage.skip(
        fmt::format("{}{} recording(s) of workers were not compared", which_run, helpers));
  }
}

Status print_diff(const DiffArguments& arguments) {
  const Job a = Job::at(arguments.a);
  const bool by_module = !arguments.by.empty();
  if (by_module && arguments.b.empty())
    throw std::runtime_error("--by module needs two runs to compare");
  const DiffReport report =
      arguments.b.empty()
          ? compare_ranks(a)
          : compare_jobs(a, Job::at(arguments.b), {.rtol = arguments.rtol, .by_module = by_module});
  if (by_module && report.comparison.evidence < diff::Evidence::Sketches) {
    throw std::runtime_error(
        "--by module needs hashes: record both with SIMPLE_TRACE=norms,hashes,output=run.trace");
  }
  std::cout << (arguments.json ? report.json(by_module) : finding_text(report.finding(by_module)));
  return status_of(report.comparison.first.has_value(), /*has_hint=*/false,
                   report.comparison.account(), arguments.strict);
}

}  // namespace

void declare_rtol(CLI::App& command, std::optional<double>& rtol) {
  const auto check = [](const std::string& text) {
    const double number = std::strtod(text.c_str(), nullptr);
    return number >= 0 && number <= 2 ? "" : "give a relative distance from 0 to 2, such as 0.05";
  };
  command
      .add_option(
          "--rtol", rtol,
          "ignore relative distances up to this (default: exact, unless dtypes or devices differ)")
      ->check(check);
}

DiffReport compare_jobs(const Job& a, const Job& b, const CompareOptions& options) {
  const auto left = a.mains();
  const auto right = b.mains();
  const bool is_one_pair = left.size() == 1 && right.size() == 1;
  std::optional<DiffReport> earliest;
  Coverage of_all_ranks;
  size_t pairs = 0;
  for (const Job::Member& member : left) {
    const auto other =
        is_one_pair ? right.begin() : std::ranges::find(right, member.rank, &Job::Member::rank);
    if (other == right.end()) continue;
    ++pairs;
    DiffReport report = compare_recordings(member.path, other->path, options);
    of_all_ranks.add(report.comparison.coverage);
    if (!earliest || blame_order_of(report) < blame_order_of(*earliest))
      earliest = std::move(report);
  }
  if (!earliest) {
    throw std::runtime_error(
        "the two runs have no rank or main process in common: name the two recordings to compare");
  }
  Comparison& comparison = earliest->comparison;
  comparison.coverage.add(of_all_ranks);
  if (!is_one_pair) {
    comparison.notes.push_back(
        fmt::format("{} rank(s) compared, of {} in a and {} in b; the counts above are one rank's",
                    pairs, left.size(), right.size()));
    if (a.from_folder && b.from_folder && pairs < std::max(left.size(), right.size()))
      comparison.cast_doubt("only one run has some of the ranks: record the same ranks of both");
  }
  add_notes(a, "in a, ", comparison);
  add_notes(b, "in b, ", comparison);
  return *std::move(earliest);
}

DiffReport compare_ranks(const Job& job) {
  const auto ranks = job.mains();
  if (ranks.size() < 2)
    throw std::runtime_error("give two runs to compare, or the folder of a job with several ranks");
  Comparison comparison;
  size_t other = 0;
  while (!comparison.first && ++other < ranks.size()) {
    comparison.notes.clear();
    compare_collectives(ranks[0].path, ranks[other].path, comparison);
  }
  comparison.ranks_compared = ranks.size();
  add_notes(job, "", comparison);
  return {comparison, ranks[0].path, ranks[std::min(other, ranks.size() - 1)].path};
}

Action declare_diff(CLI::App& command) {
  auto arguments = std::make_shared<DiffArguments>();
  command.add_option("A", arguments->a, "a recording with hashes, or a folder")->required();
  command.add_option("B", arguments->b,
                     "another run's or rank's; without it, A's ranks are compared");
  declare_rtol(command, arguments->rtol);
  command.add_option("--by", arguments->by, "also list the distance of each module's output")
      ->transform(CLI::IsMember({"module"}, CLI::ignore_case));
  declare_strict(command, arguments->strict);
  command.add_flag("--json", arguments->json, "print JSON");
  return [arguments] { return print_diff(*arguments); };
}

}  // namespace simple_trace::cli
