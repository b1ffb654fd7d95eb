#pragma once

#include <simple_trace/simple_trace.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The table of options, which serves Python keywords, the Options struct, SIMPLE_TRACE and `help`.
// Every function here throws std::invalid_argument for bad input, naming the remedy.
namespace simple_trace {

// Names and values as typed. A list option appears once for each item.
using OptionItems = std::vector<std::pair<std::string, std::string>>;

Options parse_options(const OptionItems& items);
// The items that parse_options() turns back into `options`.
OptionItems option_items(const Options& options);
// Checks options that were set as fields, and gives each word its one spelling.
Options normalised(const Options& options);

// What a value of SIMPLE_TRACE asks for.
struct Request {
  bool help = false;
  std::optional<Options> options;  // none for "off"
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
