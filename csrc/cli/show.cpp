#include <deque>
#include <map>
#include <memory>

#include "base/line_writer.h"
#include "commands.h"
#include "progress.h"
#include "report/text_trace.h"
#include "report/value_text.h"
#include "session/filter.h"
#include "session/option_syntax.h"
#include "session/options.h"

namespace simple_trace::cli {
namespace {

using recording::ReadEvent;

struct ShowArguments {
  std::string path;
  OptionItems items;
  std::optional<size_t> tail;
  bool open = false;
};

void check_recorded(const Options& options, const Details& recorded) {
  const Details asked = Details::of(options);
  const auto check = [](bool wanted, bool there, const std::string& option) {
    if (wanted && !there) report("warning: this was recorded without '" + option + "'");
  };
  check(asked.shapes, recorded.shapes, "shapes");
  check(options.norms, recorded.stats.summary, "norms");
  check(options.hashes, recorded.stats.hash, "hashes");
  check(asked.timing, recorded.timing, "timing");
  check(asked.where || !options.module.empty() || !options.phase.empty() || !options.steps.empty(),
        recorded.where, "where");
}

void show_lines(const recording::Job& job, const ShowArguments& arguments, const Options& options,
                const TextStyle& style) {
  recording::ReadOptions reading;
  if (!style.details.shapes) reading.wants_values = [](const Op& op) { return op.is(Op::kNote); };
  recording::Reader reader(job.paths(), reading);
  check_recorded(options, reader.details());
  Globs globs(options);
  Filter filter(globs);
  bool any_in_range = false;
  bool knows_steps = !reader.details().where;
  const StepRange steps = parse_steps(options.steps);
  Progress progress(reader, /*prints_meanwhile=*/!arguments.tail);
  std::deque<std::string> tail;
  std::string line;
  for (const ReadEvent* event = reader.next(); event != nullptr && std::cout;
       event = reader.next()) {
    progress.tick();
    const Call& call = *event->call;
    const bool begins = event->kind == ReadEvent::Kind::CallInto;
    knows_steps |= call.where.has_step();
    if (!(begins || event->kind == ReadEvent::Kind::StepOut) || !steps.contains(call.where.step) ||
        !includes_rank(options, call.thread.rank)) {
      continue;
    }
    any_in_range = true;
    if (!filter.shows(call)) continue;
    line.clear();
    (begins ? append_call_line : append_step_out_line)(line, call, style);
    line += '\n';
    if (!arguments.tail) {
      std::cout << line;
      continue;
    }
    tail.push_back(line);
    if (tail.size() > *arguments.tail) tail.pop_front();
  }
  for (const std::string& kept : tail) std::cout << kept;
  if (!std::cout.flush()) return;
  for (const std::string& complaint : globs.complaints("among the recorded ops")) report(complaint);
  if (!knows_steps && !options.steps.empty())
    report("--steps is of no use here: " + std::string(kUnknownStepsAdvice));
  else if (!any_in_range && !(options.steps.empty() && options.rank.empty()))
    report("--steps and --rank matched nothing among the recorded ops");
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
  command.add_flag("--open", arguments->open, "each thread's unfinished ops, or else its last one")
      ->excludes(tail);
  return [arguments] {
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
