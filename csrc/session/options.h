#pragma once

#include <simple_trace/simple_trace.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The table of options, which serves Python keywords, the Options struct, SIMPLE_TRACE and `help`.
// Every function here throws std::invalid_argument for bad input, naming the remedy.
namespace simple_trace {

// The public options, and those that have no field there.
struct Settings : Options {
  Settings(Options given = {}) : Options(std::move(given)) {}

  bool observed = false;  // the calls go to one of the Python package's checks, and to no output
  bool is_exclusive = false;  // it runs such a check, so the rules of outer blocks pause
  // Under the pytest plugin. Findings are kept for it, and those of children go to this file.
  std::string spool;
  bool is_inherited = false;  // by a child that was not forked

  bool operator==(const Settings&) const = default;
};

bool is_recording(const Options& options);
bool is_tree(const Options& options);
bool writes_to_file(const Options& options);

inline constexpr std::string_view kStopAtNan = "nan";

// What a value of `check` or `nan` asks for.
struct Mode {
  explicit Mode(std::string_view value)
      : is_on(!value.empty() && value != "0"),
        raises(value.starts_with("raise")),
        reports_every_nan(value.ends_with("any")) {}

  bool is_on;
  bool raises;
  bool reports_every_nan;
};

// Names and values as typed. A list option appears once for each item.
using OptionItems = std::vector<std::pair<std::string, std::string>>;

Settings parse_options(const OptionItems& items);
// The items that parse_options() turns back into `options`.
OptionItems option_items(const Settings& options);
// Checks options that were set as fields, and gives each value its canonical spelling.
Settings normalised(const Settings& options);

// What a value of SIMPLE_TRACE asks for.
struct Request {
  bool help = false;
  std::optional<Settings> options;  // none for "off"
};
Request parse_request(std::string_view text);

std::string options_help();

// The options that also apply to showing a recording.
struct ShowOption {
  std::string_view name;
  std::string_view placeholder;  // empty for a switch
  std::string_view help;
};
std::vector<ShowOption> show_options();

}  // namespace simple_trace
