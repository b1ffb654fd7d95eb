#include "tree/layout.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include "base/text.h"
#include "report/value_text.h"

namespace simple_trace::tree {
namespace {

using enum Token::Kind;

constexpr size_t kDeepestIndent = 24;
constexpr size_t kLongestThreadName = 40;
constexpr std::string_view kOtherRates = "other numbers in the optimizer";

// By Token::Kind.
constexpr std::string_view kColours[] = {"", "1", "36", "1;36", "32", "", "", "1;31", "33", "2"};

void add_troubles(Line& line, unsigned troubles) {
  if ((troubles & Entry::kHasFailure) != 0) line.add(" [failed]", Alarm);
  if ((troubles & Entry::kHasNan) != 0) line.add(" [NaN]", Alarm);
  if ((troubles & Entry::kHasInf) != 0) line.add(" [Inf]", Alarm);
}

// What enters `first` and what leaves `last`. Only a forward pass has a clear beginning and end.
void add_flow(Line& line, const Entry& first, const Entry& last) {
  const auto is_forward = [](const Entry* op) {
    return op != nullptr && op->whole.call.where.phase == Phase::Forward;
  };
  const Entry* input = first.heading ? first.input.get() : nullptr;
  const Entry* output = last.heading ? last.output.get() : &last;
  if (is_forward(input)) {
    line.add(" (");
    add_main_tensor(line, input->whole.call, Argument);
    line.add(")");
  }
  Line results;
  if (is_forward(output)) add_main_tensor(results, output->whole.call, Result);
  if (!results.tokens.empty()) line.add(" -> ");
  for (const Token& token : results.tokens) line.add(token.text, token.kind);
}

// Gives up the next least useful detail, if there is one left.
bool shorten(LineStyle& style) {
  constexpr size_t kMostOptions = 5;
  if (style.most_options == 0) return false;
  if (style.has_parameter_types) {
    style.has_parameter_types = false;
    style.most_listed = 1;
  } else if (style.most_typed > 1) {
    style.most_typed = 1;
  } else {
    style.most_options = std::min(style.most_options - 1, kMostOptions);
  }
  return true;
}

std::string index_text(const Entry& entry) {
  return "  #" + escaped(CallId::of((entry.heading ? *entry.first_op : entry).whole.call).text());
}

}  // namespace

Layout::Layout(const TreeStyle& style, const ThreadId& thread, std::string& out)
    : style_(style), out_(out) {
  if (thread.rank != process::kNoRank) thread_ = fmt::format("[rank {}] ", thread.rank);
  if (const std::string name = escaped(thread.name.text()); !name.empty())
    thread_ += fmt::format("[{}] ", prefix(name, std::min(name.size() - 1, kLongestThreadName)));
}

std::string Layout::margin(size_t level) const {
  return thread_ + std::string(2 * std::min(level, kDeepestIndent), ' ');
}

void Layout::write_line(const Line& line, size_t level) {
  const std::string start = margin(level);
  const std::string continued = start + "    ";
  out_ += start;
  size_t room = kWidth - start.size();
  for (const Token& token : line.tokens) {
    const std::string_view colour = style_.colour ? kColours[static_cast<size_t>(token.kind)] : "";
    for (std::string_view rest = token.text; !rest.empty();) {
      // It breaks at a space, or else before the token, or else wherever the line is full.
      size_t space = rest.size() > room ? rest.rfind(' ', room) : std::string_view::npos;
      if (space == std::string_view::npos && rest.size() > room &&
          rest.size() <= kWidth - continued.size())
        space = 0;
      const std::string_view part = prefix(rest, std::min(space, room));
      out_ += colour.empty() || part.empty() ? std::string(part)
                                             : fmt::format("\033[{}m{}\033[0m", colour, part);
      room -= part.size();
      rest.remove_prefix(part.size());
      if (rest.empty()) break;
      rest = trimmed(rest);
      if (out_.ends_with(' ')) out_.pop_back();
      out_ += '\n' + continued;
      room = kWidth - continued.size();
    }
  }
  out_ += '\n';
}

void Layout::write(const Heading& heading, size_t level) {
  Line line;
  line.add(escaped(heading.title()), Title);
  write_line(line, level);
}

void Layout::write(const Folded& folded, std::string_view module, size_t level) {
  if (const Loop* loop = std::get_if<Loop>(&folded)) return write_loop(*loop, module, level);
  const Entry& entry = *std::get<EntryPtr>(folded);
  entry.heading ? write_repeat(entry, module, level) : write_op(entry, module, level);
}

void Layout::write_op(const Entry& entry, std::string_view module, size_t level) {
  const Call& call = entry.whole.call;
  const std::string_view own_module = call.where.site->module.text();
  std::string place = index_text(entry);
  if (style_.timing && call.duration_ns != kUntimed) place += " " + duration_text(call.duration_ns);
  if (const std::string source = short_source_line(*call.where.site); !source.empty())
    place += " " + source;
  const auto line_with = [&](const LineStyle& style) {
    Line line;
    if (const std::string_view below = name_below(module, own_module); !below.empty()) {
      line.add(escaped(below), Title);
      line.add(": ");
    }
    add_op(line, call, entry.whole.returned, style);
    line.add(place, Faint);
    if (style_.marked == CallId::of(call)) line.add("  <-- here", Alarm);
    return line;
  };
  LineStyle style{.stats = style_.stats};
  Line line = line_with(style);
  // An op that went wrong is worth a second line, and so are statistics that were asked for.
  const bool may_wrap = (entry.troubles & Entry::kHasFailure) != 0 || style_.stats.any();
  while (!may_wrap && margin(level).size() + line.width() > kWidth && shorten(style))
    line = line_with(style);
  write_line(line, level);

  std::vector<Folded> nested;
  LoopFolder loops;
  for (const EntryPtr& inner : entry.nested)
    style_.marked ? (void)nested.emplace_back(inner) : loops.add(inner, nested);
  loops.flush(nested);
  for (const Folded& inner : nested) write(inner, own_module, level + 1);
  if (entry.nested_left_out == 0) return;
  line = {};
  line.add(fmt::format("... {} more nested ops are left out", entry.nested_left_out), Faint);
  write_line(line, level + 1);
}

void Layout::write_repeat(const Entry& entry, std::string_view module, size_t level) {
  Line line;
  line.add(escaped(name_below(module, entry.heading->title())), Title);
  if (entry.heading->kind == Heading::Kind::Module) add_flow(line, entry, entry);
  line.add(fmt::format(": {} op{}, as in {}", entry.ops, entry.ops == 1 ? "" : "s",
                       escaped(name_below(module, entry.original))));
  if (entry.has_other_rates) line.add(fmt::format(", with {}", kOtherRates));
  add_troubles(line, entry.troubles);
  line.add(index_text(entry), Faint);
  write_line(line, level);
}

void Layout::write_loop(const Loop& loop, std::string_view module, size_t level) {
  const auto name = [&](std::string_view whole) { return escaped(name_below(module, whole)); };
  const std::optional<Heading>& heading = loop.model->heading;
  const std::string what = loop.period > 1 ? fmt::format("the last {} {} repeat", loop.period,
                                                         loop.has_headings ? "entries" : "ops")
                           : heading       ? name(heading->title()) + " repeats"
                                           : "the last op repeats";
  Line line;
  line.add(fmt::format("... {} {} more time{} ({} in all)", what, loop.rounds,
                       loop.rounds == 1 ? "" : "s", loop.rounds + 1),
           Title);
  if (loop.first_name != loop.last_name)
    line.add(fmt::format(": {} to {}", name(loop.first_name), name(loop.last_name)));
  if (!heading || heading->kind == Heading::Kind::Module) add_flow(line, *loop.first, *loop.last);
  add_troubles(line, loop.troubles);

  std::vector<std::string> changes;
  changes.reserve(loop.sizes.size() + loop.numbers.size() + 1);
  for (const auto& sizes : loop.sizes)
    changes.push_back(fmt::format("[{}]", fmt::join(sizes, ",")));
  for (const auto& [argument, range] : loop.numbers) {
    std::string& text = changes.emplace_back(
        escaped(fmt::format("{} {}={:g}", argument.first, argument.second, range.least)));
    if (range.most != range.least) text += fmt::format("..{:g}", range.most);
  }
  if (loop.has_other_rates) changes.emplace_back(kOtherRates);
  if (!changes.empty()) line.add(fmt::format(", with {}", fmt::join(changes, ", ")));
  line.add(index_text(*loop.first), Faint);
  write_line(line, level);
}

}  // namespace simple_trace::tree
