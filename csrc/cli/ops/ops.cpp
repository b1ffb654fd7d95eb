#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <memory>

#include "commands.h"
#include "ops/op_tests.h"
#include "output_file.h"
#include "progress.h"
#include "report/value_text.h"

namespace simple_trace::cli {
namespace {

constexpr std::string_view kHowNames[] = {"kernel", "decomposed", "fallback"};
constexpr size_t kMaxArgumentsShown = 300;

struct OpsArguments {
  std::string path;
  std::string tests;
  bool json = false;
};

// The slowest come first.
std::vector<const OpSignature*> listed(const std::vector<OpSignature>& all) {
  std::vector<const OpSignature*> rows;
  for (const OpSignature& signature : all) {
    if (signature.calls > 0) rows.push_back(&signature);
  }
  std::ranges::stable_sort(rows, std::greater(), &OpSignature::total_ns);
  return rows;
}

std::vector<std::string_view> names_of_parts(const OpSignature& whole,
                                             const std::vector<OpSignature>& all) {
  std::vector<std::string_view> names;
  if (whole.how != OpSignature::How::Decomposed) return names;
  for (const uint32_t part : whole.parts) {
    const std::string_view name = all[part].call.op->name.text();
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

void print_signatures_as_json(const OpSignatures& signatures, bool timed) {
  Json ops = Json::array();
  for (const OpSignature* row : listed(signatures.all)) {
    Json call = call_json(row->call, /*returned=*/false);
    ops.push_back({{"op", row->call.op->name.text()},
                   {"kernel", row->call.op->kernel.text()},
                   {"inputs", std::move(call["inputs"])},
                   {"input_names", std::move(call["input_names"])},
                   {"calls", row->calls},
                   {"total_ns", timed ? Json(row->total_ns) : Json()},
                   {"how", kHowNames[static_cast<size_t>(row->how)]},
                   {"into", names_of_parts(*row, signatures.all)}});
  }
  std::cout << json_text({{"ops", std::move(ops)}, {"calls_left_out", signatures.calls_left_out}})
            << '\n';
}

void print_signatures(const std::vector<OpSignature>& all, bool timed) {
  const std::vector<const OpSignature*> rows = listed(all);
  const auto count = [&](OpSignature::How how) {
    return std::ranges::count(rows, how, &OpSignature::how);
  };
  using enum OpSignature::How;
  std::cout << fmt::format(
      "{} signatures: {} ran on a kernel, {} decomposed, {} fell back to the CPU\n", rows.size(),
      count(Kernel), count(Decomposed), count(Fallback));
  constexpr std::string_view kColumns = "{:>10} {:>10}  {:<10}  {}\n";
  std::cout << fmt::format(kColumns, "calls", "total", "how", "signature");
  for (const OpSignature* row : rows) {
    const std::string arguments = values_text(row->call.arguments);
    std::string text = fmt::format("{}({}{})", escaped(row->call.op->name.text()),
                                   prefix(arguments, kMaxArgumentsShown),
                                   arguments.size() > kMaxArgumentsShown ? "..." : "");
    if (const auto parts = names_of_parts(*row, all); !parts.empty())
      text += escaped(fmt::format(" into {}", fmt::join(parts, ", ")));
    std::cout << fmt::format(kColumns, row->calls, timed ? duration_text(row->total_ns) : "-",
                             kHowNames[static_cast<size_t>(row->how)], text);
  }
}

void save_tests(const std::vector<OpSignature>& all, const std::string& path, bool has_ranges) {
  const OpTests tests = write_op_tests(all);
  if (tests.count == 0) throw std::runtime_error("the recording has no op that can be tested");
  std::ofstream file(with_home(path));
  file << tests.source;
  file.close();
  check_written(file, path);
  if (!has_ranges) {
    report(
        "warning: this was recorded without 'norms', so the tests know no ranges, and their "
        "integer tensors are all zeros");
  }
  report(fmt::format("wrote {} tests to {}; OPS_DEVICE names the device to test", tests.count,
                     quote(path)));
}

Status list_ops(const OpsArguments& arguments) {
  if (!arguments.tests.empty()) refuse_to_overwrite_a_recording(arguments.tests, "--tests");
  const auto job = recording::Job::at(arguments.path);
  recording::Reader reader(job.paths(), {.wants_freed = true});
  const Details& details = reader.details();
  if (!details.shapes && reader.start_ns()) {
    throw std::runtime_error(
        "this was recorded without 'shapes', so it has no signatures: record with "
        "SIMPLE_TRACE=norms,output=run.trace");
  }
  OpSignatures signatures;
  {
    Progress progress(reader);
    while (const recording::ReadEvent* event = reader.next()) {
      signatures.add(*event);
      progress.tick();
    }
  }
  report_notes(job);
  if (reader.trimmed()) report("note: the earlier ops were dropped from the recording");
  if (signatures.calls_left_out > 0) {
    report(
        fmt::format("warning: only the first {} signatures are listed, which leaves out {} calls",
                    OpSignatures::kMost, signatures.calls_left_out));
  }
  if (!arguments.tests.empty()) save_tests(signatures.all, arguments.tests, details.stats.summary);
  if (arguments.json) {
    print_signatures_as_json(signatures, details.timing);
  } else if (arguments.tests.empty()) {
    print_signatures(signatures.all, details.timing);
  }
  return Status::NothingFound;
}

}  // namespace

Action declare_ops(CLI::App& command) {
  auto arguments = std::make_shared<OpsArguments>();
  command.add_option("FILE", arguments->path, "a recording, or a folder")->required();
  command.add_flag("--json", arguments->json, "print JSON");
  command
      .add_option("--tests", arguments->tests, "write a pytest file that tests each on a device")
      ->type_name("OUT.py");
  return [arguments] { return list_ops(*arguments); };
}

}  // namespace simple_trace::cli
