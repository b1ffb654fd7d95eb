#include <csignal>
#include <iostream>

#include "base/messages.h"
#include "commands.h"
#include "session/consumers.h"

namespace simple_trace::cli {
namespace {

struct Command {
  const char* name;
  const char* help;
  Action (*declare)(CLI::App&);
};

constexpr Command kCommands[] = {
    {"show", "Print the text trace", declare_show},
    {"summary", "Say what raised, where the time went and what waited for a device",
     declare_summary},
    {"ops", "List the distinct signatures of ops, or write a test for each", declare_ops},
    {"export", "Write the calls as JSON Lines or as a Perfetto timeline", declare_export},
    {"diff", "Name the first op at which two runs, or two ranks, part", declare_diff},
    {"report", "Show findings, norms and times as one HTML page", declare_report},
};

Status run(int argc, char** argv) {
  CLI::App app("Reads recordings made with SIMPLE_TRACE=output=run.trace", "simple-trace");
  app.set_version_flag("--version", SIMPLE_TRACE_VERSION);
  app.require_subcommand(1);
  app.ignore_case()->option_defaults()->ignore_case();
  Status status = Status::NothingFound;
  const auto add = [&](std::string_view name, std::string_view help, const auto& declare) {
    CLI::App& subcommand = *app.add_subcommand(std::string(name), std::string(help));
    subcommand.callback([&status, action = declare(subcommand)] { status = action(); });
  };
  for (const Command& command : kCommands) add(command.name, command.help, command.declare);
  for (const analysis::Kind* kind : analysis_kinds()) {
    if (kind->help.empty()) continue;
    add(kind->name, kind->help,
        [kind](CLI::App& command) { return declare_analysis(command, *kind); });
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
