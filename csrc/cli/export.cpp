#include <fstream>
#include <memory>

#include "base/text.h"
#include "commands.h"
#include "output_file.h"
#include "progress.h"
#include "report/json.h"
#include "report/perfetto.h"

namespace simple_trace::cli {
namespace {

struct ExportArguments {
  std::string path;
  std::string format = "jsonl";
  std::string output = "-";
};

Status export_calls(const ExportArguments& arguments) {
  const auto job = recording::Job::at(arguments.path);
  recording::Reader reader(job.paths());
  report_notes(job);
  const bool to_stdout = arguments.output == "-";
  refuse_to_overwrite_a_recording(arguments.output);
  std::ofstream file;
  if (!to_stdout) file.open(with_home(arguments.output));
  std::ostream& out = to_stdout ? std::cout : file;
  const std::string name = to_stdout ? "stdout" : arguments.output;
  check_written(out, name);

  Progress progress(reader, /*prints_meanwhile=*/to_stdout);
  recording::CallsInOrder calls(reader);
  std::optional<PerfettoWriter> timeline;
  if (arguments.format == "perfetto")
    timeline.emplace(out, job.from_folder ? reader.start_ns() : std::nullopt);
  while (const auto whole = calls.next()) {
    progress.tick();
    if (timeline) {
      timeline->add(*whole);
    } else {
      out << call_json_text(whole->call, whole->returned) << '\n';
    }
    check_written(out, name);
  }
  if (timeline) timeline->finish();
  // A network file system may report a full disk only when the file is closed.
  to_stdout ? (void)out.flush() : file.close();
  check_written(out, name);
  return Status::NothingFound;
}

}  // namespace

Action declare_export(CLI::App& command) {
  auto arguments = std::make_shared<ExportArguments>();
  command.add_option("FILE", arguments->path, "a recording, or a folder")->required();
  command.add_option("--format", arguments->format, "(default: jsonl)")
      ->transform(CLI::IsMember({"jsonl", "perfetto"}, CLI::ignore_case));
  command.add_option("-o,--output", arguments->output, "a file (default: standard output)");
  return [arguments] { return export_calls(*arguments); };
}

}  // namespace simple_trace::cli
