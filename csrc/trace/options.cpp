#include "trace/options.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <map>
#include <stdexcept>
#include <variant>

#include "trace/details.h"
#include "trace/quantities.h"
#include "trace/spelling.h"
#include "trace/where.h"

namespace simple_trace {
namespace {

constexpr size_t kMaxValueLength = 4096;

// A reader returns the value in its one spelling, or throws what should have been given.
using Reader = std::string (*)(std::string_view value);

std::string read_switch(std::string_view value) {
  if (const auto on = parse_switch(value)) return *on ? "1" : "0";
  throw std::invalid_argument("use 1 or 0 (also on, off, true, false)");
}

template <int Least>
std::string read_count(std::string_view value) {
  const auto number = parse_integer(value);
  if (number && *number >= Least && *number <= std::numeric_limits<int>::max()) {
    return std::to_string(*number);
  }
  throw std::invalid_argument(fmt::format("use a whole number from {} up", Least));
}

std::string read_glob(std::string_view value) {
  return std::string(trimmed(value));
}

std::string read_skip(std::string_view value) {
  return lowercase(trimmed(value)) == "views" ? "views" : read_glob(value);
}

std::string read_word(std::string_view value, std::span<const std::string_view> words) {
  std::string word = lowercase(trimmed(value));
  if (std::ranges::find(words, word) != words.end()) return word;
  throw std::invalid_argument(fmt::format("did you mean '{}'? The choices are {}",
                                          nearest(word, words), fmt::join(words, ", ")));
}

std::string read_nan(std::string_view value) {
  if (parse_switch(value)) return read_switch(value);
  return read_word(value, std::array<std::string_view, 3>{"raise", "on", "off"});
}

std::string read_format(std::string_view value) {
  return read_word(value, std::array<std::string_view, 2>{"default", "ipex"});
}

std::string read_phase(std::string_view value) {
  std::string glob = lowercase(trimmed(value));
  const auto phases = std::span(kPhaseNames).subspan(1);
  if (std::ranges::any_of(phases, [&](auto phase) { return any_matches({glob}, phase); }))
    return glob;
  return read_word(value, phases);
}

template <auto Parse>
std::string read_quantity(std::string_view value) {
  Parse(value);
  return std::string(trimmed(value));
}

std::string read_output(std::string_view value) {
  std::string lower = lowercase(trimmed(value));
  if (lower == "stdout" || lower == "stderr") return lower;
  if (lower.ends_with(".json") || lower.ends_with(".jsonl")) {
    throw std::invalid_argument("record to run.trace, then run: simple-trace export run.trace");
  }
  return std::string(value);
}

enum class Use : uint8_t {
  Tracing,  // while tracing only
  Text,     // for text, whether live or shown from a recording
  Anywhere,
};

struct Option {
  std::string_view name;
  std::string_view placeholder;  // empty if the name may stand alone
  std::variant<bool Options::*, std::optional<bool> Options::*, int Options::*,
               std::string Options::*, std::vector<int> Options::*,
               std::vector<std::string> Options::*>
      field;
  Reader read;
  Use use;
  std::string_view help;
};

// clang-format off
constexpr Option kOptions[] = {
  {"shapes", "", &Options::shapes, read_switch, Use::Anywhere, "dtype, shape and device of tensors, and the other arguments"},
  {"norms", "", &Options::norms, read_switch, Use::Anywhere, "shapes, plus each result's norm, min, max, mean, NaN and Inf counts"},
  {"hashes", "", &Options::hashes, read_switch, Use::Anywhere, "shapes, plus a 64-bit hash of each result's values"},
  {"where", "", &Options::where, read_switch, Use::Anywhere, "each op's step, phase, module, label and source line"},
  {"timing", "", &Options::timing, read_switch, Use::Anywhere, "each op's duration"},
  {"nan", "", &Options::nan, read_nan, Use::Tracing, "report the origin of a NaN or Inf that does harm; nan=raise raises"},
  {"output", "PATH", &Options::output, read_output, Use::Tracing, "stdout (the default), stderr, a text file, or a recording: *.trace"},
  {"op", "GLOB", &Options::op, read_glob, Use::Text, "show only these ops; repeat for more"},
  {"skip", "GLOB", &Options::skip, read_skip, Use::Text, "hide these ops; skip=views hides views and allocations"},
  {"module", "GLOB", &Options::module, read_glob, Use::Text, "show only the ops of these modules and those inside them"},
  {"phase", "GLOB", &Options::phase, read_phase, Use::Text, "show only forward, backward, recompute or optimizer ops"},
  {"depth", "N", &Options::depth, read_count<1>, Use::Text, "show N levels; 1 is what the program itself called"},
  {"rank", "N", &Options::rank, read_count<0>, Use::Anywhere, "only this rank; repeat for more"},
  {"steps", "A-B", &Options::steps, read_quantity<parse_steps>, Use::Anywhere, "only these steps, which count from 0"},
  {"this_thread", "", &Options::this_thread, read_switch, Use::Tracing, "only the enabling thread and the work it launches"},
  {"signal", "USR2", &Options::signal, read_quantity<parse_signal>, Use::Tracing, "start dormant; each signal switches tracing on or off"},
  {"keep", "SIZE", &Options::keep, read_quantity<parse_size>, Use::Tracing, "a recording keeps only its newest SIZE, such as 64MB"},
  {"sync", "", &Options::sync, read_switch, Use::Tracing, "wait for the device after each op"},
  {"format", "NAME", &Options::format, read_format, Use::Text, "default, or ipex for the columns of IPEX's Simple Trace"},
};
// clang-format on

using Texts = std::vector<std::string>;

void store(bool& field, const std::string& value) {
  field = value == "1";
}
void store(std::optional<bool>& field, const std::string& value) {
  field = value == "1";
}
void store(int& field, const std::string& value) {
  field = std::stoi(value);
}
void store(std::string& field, const std::string& value) {
  field = value;
}
template <class Item>
void store(std::vector<Item>& field, const std::string& value) {
  store(field.emplace_back(), value);
}

Texts spell(bool field) {
  return field ? Texts{"1"} : Texts{};
}
Texts spell(std::optional<bool> field) {
  return field ? Texts{*field ? "1" : "0"} : Texts{};
}
Texts spell(int field) {
  return field != 0 ? Texts{std::to_string(field)} : Texts{};
}
Texts spell(const std::string& field) {
  return field.empty() ? Texts{} : Texts{field};
}
Texts spell(const Texts& field) {
  return field;
}
Texts spell(const std::vector<int>& field) {
  Texts texts;
  for (const int number : field) texts.push_back(std::to_string(number));
  return texts;
}

bool is_list(const Option& option) {
  return std::holds_alternative<std::vector<int> Options::*>(option.field) ||
         std::holds_alternative<Texts Options::*>(option.field);
}

const Option& find_option(std::string_view typed) {
  const std::string name = lowercase(trimmed(typed));
  std::vector<std::string_view> names;
  for (const Option& option : kOptions) {
    if (option.name == name) return option;
    names.push_back(option.name);
  }
  throw std::invalid_argument(
      fmt::format("unknown option {}; did you mean '{}'? SIMPLE_TRACE=help lists them all",
                  quote(typed), nearest(name, names)));
}

std::string read_value(const Option& option, std::string_view value) {
  if (trimmed(value).empty()) {
    throw std::invalid_argument(fmt::format("option '{0}' needs a value, as in {0}={1}",
                                            option.name,
                                            option.placeholder.empty() ? "1" : option.placeholder));
  }
  try {
    if (value.size() > kMaxValueLength || value.find('\0') != std::string_view::npos) {
      throw std::invalid_argument(
          fmt::format("use at most {} bytes, none of them zero", kMaxValueLength));
    }
    return option.read(value);
  } catch (const std::invalid_argument& remedy) {
    throw std::invalid_argument(
        fmt::format("bad value {} for option '{}': {}", quote(value), option.name, remedy.what()));
  }
}

}  // namespace

Options parse_options(const OptionItems& items) {
  Options options;
  std::map<std::string_view, std::string> given;
  for (const auto& [name, typed] : items) {
    const Option& option = find_option(name);
    const std::string value = read_value(option, typed);
    const std::string& first = given.try_emplace(option.name, value).first->second;
    if (first != value && !is_list(option)) {
      throw std::invalid_argument(fmt::format("option '{}' takes one value, but got {} and {}",
                                              option.name, quote(first), quote(value)));
    }
    std::visit([&](auto field) { store(options.*field, value); }, option.field);
  }
  for (const auto& [name, value] : given) {
    if (is_recording(options) && find_option(name).use == Use::Text) {
      throw std::invalid_argument(fmt::format(
          "a recording holds every op, so it takes no '{0}': use simple-trace show --{0} on it",
          name));
    }
  }
  if (!options.keep.empty() && !is_recording(options)) {
    throw std::invalid_argument("'keep' bounds a recording: add output=run.trace");
  }
  return options;
}

OptionItems option_items(const Options& options) {
  OptionItems items;
  for (const Option& option : kOptions) {
    const Texts texts = std::visit([&](auto field) { return spell(options.*field); }, option.field);
    for (const std::string& text : texts) items.emplace_back(option.name, text);
  }
  return items;
}

Options normalised(const Options& options) {
  return parse_options(option_items(options));
}

Request parse_request(std::string_view text) {
  Request request;
  OptionItems items;
  std::optional<bool> on;
  while (!text.empty()) {
    const size_t comma = std::min(text.find(','), text.size());
    const std::string_view item = trimmed(text.substr(0, comma));
    text.remove_prefix(std::min(comma + 1, text.size()));
    if (item.empty()) continue;
    if (const size_t equals = item.find('='); equals != std::string_view::npos) {
      items.emplace_back(trimmed(item.substr(0, equals)), trimmed(item.substr(equals + 1)));
    } else if (const auto word = parse_switch(item)) {
      on = word;
    } else if (lowercase(item) == "help") {
      request.help = true;
    } else {
      items.emplace_back(item, find_option(item).placeholder.empty() ? "1" : "");
    }
  }
  if (!request.help && on.value_or(!items.empty())) request.options = parse_options(items);
  return request;
}

std::vector<ShowOption> show_options() {
  std::vector<ShowOption> shown;
  for (const Option& option : kOptions) {
    if (option.use != Use::Tracing) shown.push_back({option.name, option.placeholder, option.help});
  }
  return shown;
}

std::string options_help() {
  std::string help =
      "SIMPLE_TRACE shows every operator that a PyTorch program runs. Set it to 1, or to options\n"
      "separated by commas, as in SIMPLE_TRACE=norms,depth=1,output=trace.txt\n";
  for (const Option& option : kOptions) {
    const std::string usage = fmt::format(
        "{}{}{}", option.name, option.placeholder.empty() ? "" : "=", option.placeholder);
    help += fmt::format("\n  {:<13}{}", usage, option.help);
  }
  return help;
}

}  // namespace simple_trace
