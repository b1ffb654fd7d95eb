#include <cmath>
#include <fstream>
#include <memory>
#include <mutex>

#include "base/text.h"
#include "commands.h"
#include "job/check_job.h"
#include "output_file.h"
#include "progress.h"
#include "recording/read/whole_calls.h"
#include "report/json.h"
#include "report/perfetto.h"

namespace simple_trace::cli {
namespace {

struct ExportArguments {
  std::vector<std::string> paths;
  std::string format = "jsonl";
  std::string output = "-";
};

// Gives the timeline a recording's losses and memory while the rules read it.
class Counters : public model::Subscriber {
 public:
  // Recordings are read side by side, so the timeline has a lock.
  Counters(model::Run& run, PerfettoWriter& timeline, std::mutex& mutex)
      : run_(run), timeline_(timeline), mutex_(mutex) {
    subscribe(run.events.call_ended, &Counters::add_memory);
    subscribe(run.events.backward_began, &Counters::add_losses);
  }

 private:
  void add_memory(const Call& call, model::Owner /*owner*/) {
    if (call.memory.empty() || !run_.memory().is_whole()) return;
    const int64_t end_ns = call.time_ns + std::max<int64_t>(call.duration_ns, 0);
    const std::lock_guard lock(mutex_);
    for (const auto& [name, device] : run_.memory().devices()) {
      timeline_.add_counter(call.thread, "memory on " + std::string(name), end_ns, "bytes",
                            static_cast<double>(device.bytes));
    }
  }

  void add_losses(const model::BackwardPass& pass) {
    const std::lock_guard lock(mutex_);
    for (const model::Loss& loss : pass.losses) {
      if (loss.value && std::isfinite(*loss.value))
        timeline_.add_counter(loss.call.thread, "loss", loss.call.time_ns, loss.line(),
                              *loss.value);
    }
  }

  model::Run& run_;
  PerfettoWriter& timeline_;
  std::mutex& mutex_;
};

void add_counters_and_findings(recording::Job job, PerfettoWriter& timeline) {
  job.troubled.clear();
  std::mutex mutex;
  const auto watch = [&](model::Run& run) {
    return std::make_shared<Counters>(run, timeline, mutex);
  };
  const Report report = check_job(job, rules::kCheck, {.is_quiet = true, .watch = watch});
  for (const Finding& finding : report.findings) timeline.add_finding(finding);
}

Status export_calls(const ExportArguments& arguments) {
  const auto job = recording::Job::at(arguments.paths);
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
    add_counters_and_findings(job, timeline.emplace(out, reader.start_ns().value_or(0)));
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
  command.add_option("FILE", arguments->paths, "a recording, one for each rank, or a folder")
      ->required();
  command.add_option("--format", arguments->format, "(default: jsonl)")
      ->transform(CLI::IsMember({"jsonl", "perfetto"}, CLI::ignore_case));
  command.add_option("-o,--output", arguments->output, "a file (default: standard output)");
  return [arguments] { return export_calls(*arguments); };
}

}  // namespace simple_trace::cli
