#include "summary/summary.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <utility>

#include "report/value_text.h"

namespace simple_trace {
namespace {

using recording::ReadEvent;

template <class Item>
Item& grown_to(std::vector<Item>& items, size_t position) {
  if (position >= items.size()) items.resize(position + 1);
  return items[position];
}

bool is_single_copy(const Op& op) {
  return op.has(Fact::CopiesInto) && !op.has(Fact::ByItem);
}

Symbol device_at(const Call& call, size_t position) {
  const bool is_tensor =
      position < call.arguments.size() && call.arguments[position].kind == Value::Kind::Tensor;
  return is_tensor ? call.arguments[position].tensor.device : Symbol();
}

}  // namespace

bool RunSummary::wants_values(const Op& op) {
  return is_single_copy(op) || op.has(Fact::Syncs) || op.is(Op::kSyncs);
}

void RunSummary::add(const ReadEvent& event) {
  Thread& thread = grown_to(threads_, event.stream);
  const Call& call = *event.call;
  const bool counted = call.where.step >= first_step_ && call.where.step <= last_step_;
  if (event.kind == ReadEvent::Kind::CallInto) {
    const int64_t idle_ns = thread.depth++ == 0 ? idle_time_.begin(call, counted) : 0;
    thread.is_counted = thread.depth == 1 ? counted : thread.is_counted;
    if (!thread.is_counted) return;
    begin(thread, call);
    rows_[thread.open.back().row].idle_ns += idle_ns;
  } else {
    if (--thread.depth == 0) idle_time_.end(call, thread.is_counted);
    if (thread.is_counted) end(thread, call);
  }
}

Symbol RunSummary::row_name(const Call& call) {
  const Where& where = call.where;
  const auto cached = [&](int64_t number, const auto& spell) {
    Symbol& name = names_[number];
    return name.empty() ? name = Symbol(spell()) : name;
  };
  switch (by_) {
    case By::Op: return call.op->name;
    case By::Kernel: return call.op->kernel;
    case By::Module: return where.site->module;
    case By::Line: return cached(where.site->id, [&] { return lines_text(*where.site); });
    case By::Phase:
      return cached(static_cast<int64_t>(where.phase), [&] { return where.phase_name(); });
    default:
      return where.has_step() ? cached(where.step, [&] { return std::to_string(where.step); })
                              : Symbol();
  }
}

void RunSummary::begin(Thread& thread, const Call& call) {
  const Symbol name = row_name(call);
  Row& row = grown_to(rows_, name.id());
  row.name = name;
  row.step = call.where.step;
  ++row.calls;
  ++calls;
  if (thread.open.empty()) {
    thread.counted_sync = false;
    const int64_t step = call.where.step;
    if (call.where.has_step()) {
      steps = steps ? std::pair(std::min(steps->first, step), std::max(steps->second, step))
                    : std::pair(step, step);
    }
  }
  thread.open.push_back({name.id(), 0});
  note_device_traffic(thread, call);
}

void RunSummary::end(Thread& thread, const Call& call) {
  const OpenCall ended = thread.open.back();
  thread.open.pop_back();
  const uint64_t duration_ns =
      std::max<uint64_t>(call.duration_ns == kUntimed ? 0 : call.duration_ns, ended.nested_ns);
  Row& row = rows_[ended.row];
  row.self_ns += duration_ns - ended.nested_ns;
  // An op may nest in itself, and its time counts once.
  if (std::ranges::count(thread.open, ended.row, &OpenCall::row) == 0) row.total_ns += duration_ns;
  if (!thread.open.empty()) thread.open.back().nested_ns += duration_ns;

  if (call.fell_back_to_cpu) {
    Count& count = fallbacks_[{call.where.site, call.op->name.id(), 0}];
    if (count.times++ == 0) count.description = call.op->name.text();
  }
}

void RunSummary::note_device_traffic(Thread& thread, const Call& call) {
  if (!wants_values(*call.op)) return;
  const Symbol first = device_at(call, 0);
  if (is_single_copy(*call.op)) {
    const Symbol source = device_at(call, 1);
    if (source.empty() || source == first) return;
    Count& count = copies_[{call.where.site, source.id(), first.id()}];
    if (count.times++ == 0)
      count.description = fmt::format("{} -> {}", source.text(), first.text());
  } else if (!thread.counted_sync &&
             (call.depth == 0 || (!first.empty() && first.text() != "cpu"))) {
    // On the CPU, list only the program's own calls, which would have to wait on an accelerator.
    thread.counted_sync = true;
    Count& count = syncs_[{call.where.site, call.op->name.id(), first.id()}];
    if (count.times++ == 0) {
      count.description =
          fmt::format("{}{}{}", call.op->name.text(), first.empty() ? "" : " on ", first.text());
    }
  }
}

std::vector<RunSummary::Row> RunSummary::rows() const {
  std::vector<Row> used;
  std::ranges::copy_if(rows_, std::back_inserter(used),
                       [](const Row& row) { return row.calls > 0; });
  if (by_ == By::Module) {
    std::unordered_map<std::string_view, uint64_t> with_inner_ns;
    for (const Row& row : used) {
      const std::string_view path = row.name.text();
      for (size_t end = 0; end <= path.size(); ++end) {
        if (end == path.size() || path[end] == '.')
          with_inner_ns[path.substr(0, end)] += row.self_ns;
      }
    }
    for (Row& row : used) row.total_ns = with_inner_ns[row.name.text()];
  }
  std::ranges::stable_sort(used, std::greater(),
                           [](const Row& row) { return std::pair(row.self_ns, row.calls); });
  return used;
}

RunSummary::ByLine RunSummary::by_line(const BySite& counts) {
  ByLine lines;
  for (const auto& [key, count] : counts) {
    const Site& site = *std::get<0>(key);
    lines[{source_line(site.file, site.line), count.description}] += count.times;
  }
  return lines;
}

}  // namespace simple_trace
