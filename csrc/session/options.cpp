#include "session/options.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <limits>
#include <map>
#include <stdexcept>
#include <variant>

#include "base/leaked_singleton.h"
#include "base/text.h"
#include "dump/named_calls.h"
#include "event/where.h"
#include "recording/files/names.h"
#include "rules/registry.h"
#include "session/option_syntax.h"

namespace simple_trace {
namespace {

constexpr size_t kMaxValueLength = 4096;
constexpr size_t kMostNamedCalls = 32;

// A reader returns the value in its canonical spelling, or throws a description of a valid value.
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

std::string read_op(std::string_view value) {
  if (trimmed(value).find_first_of(" \t;") != std::string_view::npos)
    throw std::invalid_argument("put a comma, not a space or a semicolon, between ops and options");
  return read_glob(value);
}

std::string read_ignored(std::string_view value) {
  rules::ignoring({std::string(value)});
  return std::string(trimmed(value));
}

std::string read_skip(std::string_view value) {
  return lowercase(trimmed(value)) == "views" ? "views" : read_op(value);
}

std::string read_word(std::string_view value, std::span<const std::string_view> words) {
  std::string word = lowercase(trimmed(value));
  if (std::ranges::find(words, word) != words.end()) return word;
  throw std::invalid_argument(fmt::format("did you mean '{}'? The choices are {}",
                                          nearest(word, words), fmt::join(words, ", ")));
}

// `check` takes the first three of these words.
template <size_t Count>
std::string read_mode(std::string_view value) {
  constexpr std::array<std::string_view, 5> kModes{"on", "off", "raise", "any", "raise_any"};
  return parse_switch(value) ? read_switch(value)
                             : read_word(value, std::span(kModes).first(Count));
}

std::string read_format(std::string_view value) {
  return read_word(value, std::array<std::string_view, 3>{"default", "ipex", "tree"});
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

std::string read_folder(std::string_view value) {
  if (parse_switch(value)) throw std::invalid_argument("name a folder, as in dump=dumps");
  return std::string(value);
}

std::string read_stop(std::string_view value) {
  if (lowercase(trimmed(value)) == kStopAtNan) return std::string(kStopAtNan);
  try {
    return dump::read_call_index(value);
  } catch (const std::invalid_argument& remedy) {
    throw std::invalid_argument(fmt::format("use nan, or {}", remedy.what()));
  }
}

enum class Use : uint8_t {
  Tracing,  // while tracing only
  Text,     // for text, whether live or shown from a recording
  Anywhere,
};

using Field = std::variant<bool Options::*, std::optional<bool> Options::*, int Options::*,
                           std::string Options::*, std::vector<int> Options::*,
                           std::vector<std::string> Options::*>;

struct Option {
  std::string_view name;
  std::string_view placeholder;  // empty if the name may stand alone
  Field field;
  Reader read;
  Use use;
  std::string_view help;
};

// clang-format off
constexpr Option kOptions[] = {
  {"shapes", "", &Options::shapes, read_switch, Use::Anywhere, "dtype, shape and device of tensors, and the other arguments"},
  {"norms", "", &Options::norms, read_switch, Use::Anywhere, "shapes, plus each result's norm, min, max, mean, NaN and Inf counts"},
  {"hashes", "", &Options::hashes, read_switch, Use::Anywhere, "shapes, plus a 64-bit hash of each result's values"},
  {"rows", "", &Options::rows, read_switch, Use::Tracing, "norms and hashes, plus what diff needs for runs of different shapes"},
  {"where", "", &Options::where, read_switch, Use::Anywhere, "each op's step, phase, module, label and source line"},
  {"timing", "", &Options::timing, read_switch, Use::Anywhere, "each op's duration"},
  {"memory", "", &Options::memory, read_switch, Use::Tracing, "record each storage's size and when it is freed, or else report the peak at the end"},
  {"check", "", &Options::check, read_mode<3>, Use::Tracing, "report what ends the program, a NaN that does harm, and faults in training; check=raise raises"},
  {"nan", "", &Options::nan, read_mode<5>, Use::Tracing, "report the origin of a NaN or Inf that does harm; nan=raise raises; nan=any reports every NaN or Inf as soon as it is made"},
  {"ignore", "RULE|FILE:LINE", &Options::ignore, read_ignored, Use::Tracing, "drop the findings of a rule, at a line (a glob), or both, as in nan:train.py:12; may be repeated"},
  {"dump", "FOLDER", &Options::dump, read_folder, Use::Tracing, "check, and save the tensors of the op at fault with a script that replays it"},
  {"at", "INDEX", &Options::at, dump::read_call_index, Use::Tracing, "with dump, save this call as well; the index is one that a report prints"},
  {"stop", "INDEX", &Options::stop, read_stop, Use::Tracing, "open the debugger before this call, or with stop=nan after an op makes a NaN or Inf"},
  {"output", "PATH", &Options::output, read_output, Use::Tracing, "stdout (the default), stderr, a text file, or a recording: *.trace"},
  {"op", "GLOB", &Options::op, read_op, Use::Text, "show only these ops, as in op=mm,add"},
  {"skip", "GLOB", &Options::skip, read_skip, Use::Text, "hide these ops; skip=views hides views and allocations"},
  {"module", "GLOB", &Options::module, read_glob, Use::Text, "show only the ops of these modules and those inside them"},
  {"phase", "GLOB", &Options::phase, read_phase, Use::Text, "show only forward, backward, recompute or optimizer ops"},
  {"depth", "N", &Options::depth, read_count<1>, Use::Text, "show N levels; 1 is what the program itself called"},
  {"rank", "N", &Options::rank, read_count<0>, Use::Anywhere, "only these ranks, as in rank=0,3 or rank=0-3"},
  {"steps", "A-B", &Options::steps, read_quantity<parse_steps>, Use::Anywhere, "only these steps, which count from 0"},
  {"this_thread", "", &Options::this_thread, read_switch, Use::Tracing, "only the enabling thread and the work it launches"},
  {"signal", "USR2", &Options::signal, read_quantity<parse_signal>, Use::Tracing, "start dormant; each signal switches tracing on or off"},
  {"keep", "SIZE", &Options::keep, read_quantity<parse_size>, Use::Tracing, "a recording keeps only its newest SIZE, such as 64MB"},
  {"sync", "", &Options::sync, read_switch, Use::Tracing, "wait for the device after each op"},
  {"format", "NAME", &Options::format, read_format, Use::Text, "default; tree, for one line per op with repeats folded; or ipex, for IPEX's columns"},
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

Texts spelt(const Settings& options, const Option& option) {
  return std::visit([&](auto field) { return spell(options.*field); }, option.field);
}

bool is_list(const Option& option) {
  return std::holds_alternative<std::vector<int> Options::*>(option.field) ||
         std::holds_alternative<Texts Options::*>(option.field);
}

const Option* option_named(std::string_view typed) {
  const Option* found = std::ranges::find(kOptions, lowercase(trimmed(typed)), &Option::name);
  return found != std::end(kOptions) ? found : nullptr;
}

const Option& find_option(std::string_view typed) {
  if (const Option* option = option_named(typed)) return *option;
  std::vector<std::string_view> names;
  for (const Option& option : kOptions) names.push_back(option.name);
  throw std::invalid_argument(
      fmt::format("unknown option {}; did you mean '{}'? SIMPLE_TRACE=help lists them all",
                  quote(typed), nearest(trimmed(typed), names)));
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

// "0-3" stands for four ranks.
void add_ranks(Texts& values, std::string_view item) {
  constexpr int64_t kLongestRange = 1 << 16;
  const size_t dash = item.find('-', 1);
  const auto first = parse_integer(item.substr(0, dash));
  const auto last = dash != std::string_view::npos ? parse_integer(item.substr(dash + 1)) : first;
  if (!first || !last || *first < 0 || *first > *last || *last > INT32_MAX) {
    values.emplace_back(item);  // to be refused with its remedy
  } else if (*last - *first + std::ssize(values) >= kLongestRange) {
    throw std::invalid_argument("option 'rank' takes at most 65536 ranks: leave it out for all");
  } else {
    for (int64_t rank = *first; rank <= *last; ++rank) values.push_back(std::to_string(rank));
  }
}

// Splits what was typed for an option into values. Only a list option has more than one.
Texts values_in(const Option& option, std::string_view typed) {
  if (!is_list(option) || typed.size() > kMaxValueLength) return {std::string(typed)};
  const bool is_rank = option.name == "rank";
  std::string_view list = trimmed(typed);
  if (is_rank && list.starts_with('[') && list.ends_with(']'))
    list = list.substr(1, list.size() - 2);
  Texts values;
  for (const std::string_view item : split_at_commas(list))
    is_rank ? add_ranks(values, item) : (void)values.emplace_back(item);
  if (values.empty()) values.emplace_back();
  return values;
}

// Whether a word that stands alone is one more item of the list before it, as in op=mm,add.
bool continues_list(const OptionItems& items, std::string_view word) {
  const Option* before = items.empty() ? nullptr : option_named(items.back().first);
  if (before == nullptr || option_named(word) != nullptr || lowercase(word) == "help") return false;
  const auto is_number = [](std::string_view text) { return std::isdigit(text[0] & 0xff) != 0; };
  const std::string& value = items.back().second;
  const bool follows_number = is_number(word) && !value.empty() && is_number(value);
  if (follows_number && before->name == "steps")
    throw std::invalid_argument("option 'steps' takes one step or one range, as in steps=3-5");
  return is_list(*before) && (follows_number || (before->name != "rank" && !parse_switch(word)));
}

bool takes_path(std::string_view name) {
  return lowercase(name) == "output" || lowercase(name) == "dump";
}

// In "output=run.trace norms" the comma is probably missing, but a path may have a space in it.
void refuse_missing_comma(std::string_view part) {
  constexpr std::string_view kSeparators = " \t\n;";
  const size_t value = std::min(part.find('='), part.size());
  const std::string_view first = trimmed(part.substr(value < part.size() ? value + 1 : 0));
  const size_t gap = first.find_last_of(kSeparators);
  const std::string_view last = first.substr(gap + 1);
  const std::string lower = lowercase(first);
  const bool ends_in_option =
      gap != std::string_view::npos && option_named(last.substr(0, last.find('='))) != nullptr;
  const bool follows_recording = lower.find(".trace ") != std::string::npos &&
                                 last.find_first_of("./") == std::string_view::npos;
  const bool begins_with_option =
      trimmed(part.substr(0, value)).find_first_of(kSeparators) != std::string_view::npos &&
      option_named(part.substr(0, part.find_first_of(kSeparators)));
  if (begins_with_option || (!is_quoted(first) && (ends_in_option || follows_recording))) {
    throw std::invalid_argument(fmt::format(
        "{} has a space or a semicolon where options need a comma; if it belongs to the value, put "
        "that in quotes",
        quote(part)));
  }
}

// People quote single options too. A quoted word that is no option may be an item of a list, and
// keeps its quotes.
std::vector<std::string_view> parts_of_request(std::string_view text) {
  std::vector<std::string_view> parts;
  for (const std::string_view part : split_at_commas(without_outer_quotes(trimmed(text)))) {
    const std::string_view inside = trimmed(unquoted(part));
    parts.push_back(option_named(inside.substr(0, inside.find('='))) != nullptr ? inside : part);
  }
  return parts;
}

}  // namespace

bool is_recording(const Options& options) {
  return files::names_a_recording(options.output);
}

bool is_tree(const Options& options) {
  return options.format == "tree";
}

bool writes_to_file(const Options& options) {
  return !options.output.empty() && options.output != "stdout" && options.output != "stderr";
}

Settings parse_options(const OptionItems& items) {
  Settings options;
  std::map<std::string_view, std::string> given;
  for (const auto& [name, typed] : items) {
    const Option& option = find_option(name);
    for (const std::string& one : values_in(option, typed)) {
      const std::string value = read_value(option, one);
      const std::string& first = given.try_emplace(option.name, value).first->second;
      if (first != value && !is_list(option)) {
        throw std::invalid_argument(fmt::format("option '{}' takes one value, but got {} and {}",
                                                option.name, quote(first), quote(value)));
      }
      std::visit([&](auto field) { store(options.*field, value); }, option.field);
    }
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
  if (!options.at.empty() && options.dump.empty())
    throw std::invalid_argument("'at' names a call to save: add dump=FOLDER");
  if (std::max(options.at.size(), options.stop.size()) > kMostNamedCalls) {
    throw std::invalid_argument(
        fmt::format("'at' and 'stop' each take at most {} calls: give fewer", kMostNamedCalls));
  }
  return options;
}

OptionItems option_items(const Settings& options) {
  OptionItems items;
  for (const Option& option : kOptions) {
    for (const std::string& text : spelt(options, option)) items.emplace_back(option.name, text);
  }
  return items;
}

Settings normalised(const Settings& options) {
  Settings checked = parse_options(option_items(options));
  checked.observed = options.observed;
  checked.is_exclusive = options.is_exclusive;
  checked.spool = options.spool;
  checked.is_inherited = options.is_inherited;
  return checked;
}

Request parse_request(std::string_view text) {
  Request request;
  OptionItems items;
  std::optional<bool> on;
  const std::string typed = with_plain_punctuation(text);
  for (const std::string_view item : parts_of_request(typed)) {
    refuse_missing_comma(item);
    if (const size_t equals = item.find('='); equals != std::string_view::npos) {
      items.emplace_back(trimmed(item.substr(0, equals)),
                         unquoted(trimmed(item.substr(equals + 1))));
    } else if (continues_list(items, item)) {
      items.emplace_back(std::string(items.back().first), unquoted(item));
    } else if (const auto word = parse_switch(item)) {
      on = word;
    } else if (lowercase(item) == "help") {
      request.help = true;
    } else if (!items.empty() && takes_path(items.back().first) &&
               item.find_first_of("./") != std::string_view::npos) {
      throw std::invalid_argument(fmt::format(
          "{} is no option; if the comma before it belongs to the path, put the path in quotes",
          quote(item)));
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
    help += fmt::format("\n  {:<18}{}", usage, option.help);
  }
  return help;
}

}  // namespace simple_trace
