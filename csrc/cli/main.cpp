#include <csignal>
#include <iostream>

#include "base/messages.h"
#include "commands.h"

namespace simple_trace::cli {
namespace {

struct Command {
  const char* name;
  const char* help;
  Action (*declare)(CLI::App&);
};

constexpr Command kCommands[] = {
    {"show", "Print the calls, as a text trace or as a tree", declare_show},
    {"summary", "Say what raised, where the time went and what waited for a device",
     declare_summary},
    {"ops", "List the distinct signatures of ops, or write a test for each", declare_ops},
    {"export", "Write the calls as JSON Lines or as a Perfetto timeline", declare_export},
    {"diff", "Name the first op at which two runs, or two ranks, part", declare_diff},
    {"report", "Write one HTML page with the findings, the trace and plots", declare_report},
    {"check",
     "Say what went wrong: an error, a hang, mismatched collectives, a NaN or a fault in training",
     declare_check},
    {"nan", "Name the op that made a NaN or Inf that did harm", declare_nan},
    {"memory", "Give each device's peak of memory, what was alive then, and what grows",
     declare_memory},
    {"explain", "List the rules of check, or print the page of one", declare_explain},
};

Status run(int argc, char** argv) {
  CLI::App app("Reads recordings made with SIMPLE_TRACE=output=run.trace", "simple-trace");
  app.set_version_flag("--version", SIMPLE_TRACE_VERSION);
  app.require_subcommand(1);
  app.ignore_case()->option_defaults()->ignore_case();
  Status status = Status::NothingFound;
  for (const Command& command : kCommands) {
    CLI::App& subcommand = *app.add_subcommand(command.name, command.help);
    subcommand.callback([&status, action = command.declare(subcommand)] { status = action(); });
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Status::NothingFound : Status::Trouble;
  }
  if (!std::cout.flush())
    throw std::system_error(errno, std::generic_category(), "cannot write to stdout");
  return status;
}

}  // namespace
}  // namespace simple_trace::cli

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  (void)std::signal(SIGXFSZ, SIG_IGN);  // so that it is an error like any other
  try {
    return static_cast<int>(simple_trace::cli::run(argc, argv));
  } catch (const std::exception& error) {
    std::cout.flush();
    simple_trace::report(error.what());
    return static_cast<int>(simple_trace::cli::Status::Trouble);
  }
}
