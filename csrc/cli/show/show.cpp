#include <deque>
#include <map>
#include <memory>
#include <thread>

#include "base/line_writer.h"
#include "commands.h"
#include "dump/named_calls.h"
#include "progress.h"
#include "recording/read/follower.h"
#include "report/text_trace.h"
#include "report/value_text.h"
#include "session/options.h"
#include "show/trace_printer.h"

namespace simple_trace::cli {
namespace {

using recording::ReadEvent;

struct ShowArguments {
  std::string path;
  OptionItems items;
  std::optional<size_t> head;
  std::optional<size_t> tail;
  std::optional<std::string> around;
  bool follow = false;
  bool open = false;
};

void check_recorded(const Options& options, const Details& recorded) {
  const Details asked = Details::of(options);
  const auto check = [](bool wanted, bool there, const std::string& option) {
    if (wanted && !there) report("warning: this was recorded without '" + option + "'");
  };
  check(asked.shapes || is_tree(options), recorded.shapes, "shapes");
  check(options.norms, recorded.stats.summary, "norms");
  check(options.hashes, recorded.stats.hash, "hashes");
  check(asked.timing, recorded.timing, "timing");
  check(asked.where || is_tree(options) || !options.module.empty() || !options.phase.empty() ||
            !options.steps.empty(),
        recorded.where, "where");
}

// Returns whether more lines are wanted.
bool show_calls(const std::vector<std::filesystem::path>& paths,
                const recording::ReadOptions& reading, const ShowArguments& arguments,
                TracePrinter& printer) {
  recording::Reader reader(paths, reading);
  Progress progress(reader, /*prints_meanwhile=*/!arguments.tail);
  for (const ReadEvent* event = reader.next(); event != nullptr && printer.add(*event);
       event = reader.next()) {
    progress.tick();
  }
  return printer.flush();
}

// A tree is printed for each process in turn, and so are the calls around an index.
bool show_job(const recording::Job& job, const ShowArguments& arguments, const Options& options,
              TracePrinter& printer) {
  recording::ReadOptions reading;
  if (!Details::of(options).shapes && !is_tree(options))
    reading.wants_values = [](const Op& op) { return op.is(Op::kNote); };
  if (!is_tree(options) && !arguments.around)
    return show_calls(job.paths(), reading, arguments, printer);
  bool has_shown = false;
  for (const recording::Job::Member& member : job.members) {
    if (!includes_rank(options, member.rank)) continue;
    std::optional<recording::Neighbourhood> window;
    if (arguments.around) {
      window = recording::Neighbourhood::find(member.path, *arguments.around);
      if (!window) continue;
      // The ids in a tree count from the start.
      if (!is_tree(options)) reading.from_call = {window->call.thread, window->first};
    }
    has_shown = true;
    printer.start(window);
    if (!show_calls({member.path}, reading, arguments, printer)) return false;
  }
  if (arguments.around && !has_shown) {
    throw std::runtime_error("there is no call #" + escaped(*arguments.around) +
                             " here: give an index that a report on this recording prints");
  }
  return true;
}

bool follow_job(const std::string& path, TracePrinter& printer, LineLimit& out) {
  constexpr std::chrono::milliseconds kPause(200);
  std::map<std::pair<std::filesystem::path, int32_t>, recording::Follower> followers;
  const auto print = std::bind_front(&TracePrinter::add, &printer);
  printer.start();
  while (true) {
    bool is_running = false;
    const auto job = recording::Job::at(path);
    for (const recording::Job::Member& member : job.members) {
      const bool runs = member.exit.kind == recording::ProcessExit::Kind::Running;
      if (!followers[{member.path, member.exit.thread.pid}].poll(member.path, runs, print))
        return false;
      is_running |= runs;
    }
    if (!is_running) break;
    out.end_tail();
    std::this_thread::sleep_for(kPause);
  }
  for (const auto& [process, follower] : followers) {
    for (const std::string& warning : follower.warnings) report("warning: " + warning);
  }
  return printer.flush();
}

void show_lines(const recording::Job& job, const ShowArguments& arguments, const Options& options,
                const TextStyle& style) {
  const Details recorded = recording::Reader(job.paths()).details();
  check_recorded(options, recorded);
  LineLimit out(arguments.head, arguments.tail);
  TracePrinter printer(options, style, out, arguments.follow);
  const bool is_whole = arguments.follow ? follow_job(arguments.path, printer, out)
                                         : show_job(job, arguments, options, printer);
  out.end_tail();
  if (is_whole && std::cout) printer.complain(recorded.where);
}

void show_open(const recording::Job& job, TextStyle style) {
  struct ThreadEnd {
    std::deque<Call> unfinished;  // outermost first
    std::optional<Call> last;
    int64_t last_ns = 0;
  };
  std::map<ThreadId, ThreadEnd> threads;
  recording::Reader reader(job.paths(), {.only_ends = true});
  const Progress progress(reader);
  while (const ReadEvent* event = reader.next()) {
    ThreadEnd& end = threads[event->call->thread];
    if (event->kind == ReadEvent::Kind::Unfinished) {
      end.unfinished.push_front(*event->call);
    } else if (event->kind == ReadEvent::Kind::StepOut) {
      end.last = *event->call;
      end.last_ns = event->time_ns;
    }
  }

  style.details.shapes = style.details.where = true;
  const auto print = [&](const Call& call, const char* what, int64_t time_ns) {
    std::string line;
    append_call_line(line, call, style);
    const std::string age = duration_text(std::max<int64_t>(0, now_ns() - time_ns));
    std::cout << line << " | " << what << ' ' << age << " ago\n";
  };
  for (const auto& [thread, end] : threads) {
    for (const Call& call : end.unfinished) print(call, "unfinished, began", call.time_ns);
    if (end.unfinished.empty() && end.last) {
      print(*end.last, end.last->raised ? "last op, raised" : "last op, returned", end.last_ns);
    }
  }
}

}  // namespace

Action declare_show(CLI::App& command) {
  auto arguments = std::make_shared<ShowArguments>();
  command.add_option("FILE", arguments->path, "a recording, or a folder")->required();
  for (const ShowOption& option : show_options()) {
    const std::string name(option.name);
    const auto add = [arguments, name](const std::string& value) {
      arguments->items.emplace_back(name, value);
    };
    if (option.placeholder.empty()) {
      command.add_flag_callback("--" + name, [add] { add("1"); }, std::string(option.help));
    } else {
      command.add_option("--" + name)
          ->description(std::string(option.help))
          ->type_name(std::string(option.placeholder))
          ->take_all()
          ->each(add);
    }
  }
  auto* tail = command.add_option("--tail", arguments->tail, "only the last N lines")
                   ->check(CLI::Range(0, 10'000'000));
  auto* head = command.add_option("--head", arguments->head, "only the first N lines")
                   ->check(CLI::NonNegativeNumber)
                   ->excludes(tail);
  auto* around =
      command
          .add_option("--around", arguments->around, "the calls around the one that a report names")
          ->type_name("INDEX");
  auto* follow =
      command
          .add_flag("--follow", arguments->follow, "go on with new calls until the program ends")
          ->excludes(around);
  command.add_flag("--open", arguments->open, "each thread's unfinished ops, or else its last one")
      ->excludes(tail, head, around, follow);
  return [arguments] {
    if (arguments->around) arguments->around = dump::read_call_index(*arguments->around);
    const Options options = parse_options(arguments->items);
    const TextStyle style{.details = Details::of(options),
                          .ipex = options.format == "ipex",
                          .colour = LineWriter(Console::Out, true).wants_colour()};
    const auto job = recording::Job::at(arguments->path);
    arguments->open ? show_open(job, style) : show_lines(job, *arguments, options, style);
    std::cout.flush();
    report_notes(job);
    return Status::NothingFound;
  };
}

}  // namespace simple_trace::cli
