#include "page/trace_rows.h"

#include <spdlog/fmt/fmt.h>

#include <map>
#include <unordered_map>

#include "recording/read/reader.h"
#include "report/headings.h"
#include "report/value_text.h"
#include "tree/op_line.h"

namespace simple_trace::page {
namespace {

using recording::ReadEvent;
using tree::Token;

// Numbers the distinct values that it is given.
class ValueTable {
 public:
  size_t number_of(const std::string& key, const auto& make) {
    const auto [at, is_new] = numbers_.try_emplace(key, numbers_.size());
    if (is_new) values.push_back(make());
    return at->second;
  }

  Json values = Json::array();

 private:
  std::unordered_map<std::string, size_t> numbers_;
};

// Decides which calls the page has room for.
class Selection {
 public:
  Selection(uint64_t calls, std::span<const CallId> marked, uint64_t most)
      : marked_(marked),
        first_(calls <= most    ? calls
               : marked.empty() ? most * 3 / 4
                                : most * 2 / 5),
        last_from_(calls - std::min(calls, most / 4)),
        reach_(marked.empty() ? 0
                              : (most * 3 / 4 - std::min(first_, most * 3 / 4)) / marked.size()) {}

  // Ask once for each call, in order.
  bool wants(const Call& call) {
    const uint64_t number = seen_++;
    return number < first_ || number >= last_from_ ||
           std::ranges::any_of(
               marked_,
               [&](const CallId& id) {
                 // What led to a finding matters more than what followed it.
                 return id.thread == call.thread && call.index + reach_ * 3 / 4 >= id.index &&
                        call.index <= id.index + reach_ / 4;
               });
  }

 private:
  std::span<const CallId> marked_;
  uint64_t first_;
  uint64_t last_from_;
  uint64_t reach_;
  uint64_t seen_ = 0;
};

// A row is [thread, index, depth, step, place, line, nanoseconds], followed by the id of each
// tensor and the text of each statistic, for which its line leaves blanks. Lines and places are
// shared by many rows, and give their texts by number.
class RowWriter {
 public:
  // Returns the number of the row that the call will have.
  size_t begin() {
    end_gap();
    rows_.emplace_back();
    return rows_.size() - 1;
  }

  void end(size_t number, const ReadEvent& event) {
    const Call& call = *event.call;
    tree::Line line;
    tree::add_op(line, call, event.returned(),
                 {.stats = {.summary = true}, .most_listed = kMostListed});
    std::string key;
    Json blanks = Json::array();
    for (Token& token : line.tokens) {
      const bool is_stats = token.kind == Token::Kind::Stats || token.kind == Token::Kind::Alarm;
      if (token.id != 0 || is_stats) {
        blanks.push_back(is_stats ? Json(token.text) : Json(token.id));
        token.text.clear();
      }
      key.append(1, static_cast<char>(token.kind)).append(token.text);
    }
    const size_t line_number = lines_.number_of(std::to_string(call.op->id) + key, [&] {
      Json fields = {text_number(call.op->name.text()), text_number(call.op->kernel.text())};
      for (const Token& token : line.tokens)
        fields.insert(fields.end(), {token.kind, text_number(token.text)});
      return fields;
    });
    Json& row = rows_[number];
    row = {thread_number(call.thread),
           call.index,
           call.depth,
           call.where.has_step() ? Json(call.where.step) : Json(),
           place_number(call),
           line_number,
           call.duration_ns};
    row.insert(row.end(), blanks.begin(), blanks.end());
  }

  void leave_out(const Call& call) {
    ++left_out_;
    if (!call.where.has_step()) return;
    const int64_t step = call.where.step;
    steps_ = {steps_ ? std::min(steps_->first, step) : step,
              steps_ ? std::max(steps_->second, step) : step};
  }

  size_t thread_number(const ThreadId& thread) {
    return threads_.number_of(thread_key(thread), [&] {
      return Json{{"key", thread_key(thread)}, {"name", thread.name.text()}};
    });
  }

  Json take() {
    end_gap();
    return {{"threads", std::move(threads_.values)},
            {"texts", std::move(texts_.values)},
            {"places", std::move(places_.values)},
            {"lines", std::move(lines_.values)},
            {"rows", std::move(rows_)}};
  }

 private:
  static constexpr size_t kMostListed = 1000;

  size_t text_number(std::string_view text) {
    return texts_.number_of(std::string(text), [&] { return text; });
  }

  size_t place_number(const Call& call) {
    Where where = call.where;
    where.counting = Counting::Unknown;  // rows have the step
    const Site& site = *where.site;
    const bool is_helper = tree::is_kernels_helper(call);
    const std::string key = fmt::format("{} {} {} {} {}", site.id, where.phase_name(),
                                        where.node.id(), where.label.id(), is_helper);
    return places_.number_of(key, [&] {
      std::vector<Heading> headings;
      find_headings(where, headings);
      Json fields = {is_helper};
      for (const std::string_view text :
           {site.module.text(), where.node.text(), where.label.text()})
        fields.push_back(text_number(text));
      for (const std::string& text : {tree::short_source_line(site), lines_text(site)})
        fields.push_back(text_number(text));
      for (std::string_view outer; const Heading& heading : headings) {
        fields.push_back(text_number(name_below(outer, heading.name)));
        if (heading.kind == Heading::Kind::Module) outer = heading.name;
      }
      return fields;
    });
  }

  void end_gap() {
    if (left_out_ == 0) return;
    rows_.push_back(
        {{"calls", std::exchange(left_out_, 0)}, {"steps", steps_ ? Json(*steps_) : Json()}});
    steps_.reset();
  }

  ValueTable threads_;
  ValueTable texts_;
  ValueTable places_;
  ValueTable lines_;
  Json rows_ = Json::array();
  uint64_t left_out_ = 0;
  std::optional<std::pair<int64_t, int64_t>> steps_;  // the first and the last of those calls
};

}  // namespace

std::string thread_key(const ThreadId& thread) {
  return fmt::format("{}.{}", thread.pid, thread.tid);
}

Json trace_json(const std::filesystem::path& path, uint64_t calls, std::span<const CallId> marked,
                uint64_t most) {
  recording::Reader reader(path);
  Selection selection(calls, marked, most);
  TensorIds ids;
  RowWriter writer;
  std::map<uint32_t, std::vector<std::optional<size_t>>> open_rows;  // by stream
  while (const ReadEvent* event = reader.next()) {
    number_tensors(*event, ids);
    auto& open = open_rows[event->stream];
    if (event->kind != ReadEvent::Kind::CallInto) {
      if (open.back()) writer.end(*open.back(), *event);
      open.pop_back();
    } else if (selection.wants(*event->call)) {
      open.emplace_back(writer.begin());
    } else {
      writer.leave_out(*event->call);
      open.emplace_back();
    }
  }
  return writer.take();
}

}  // namespace simple_trace::page
