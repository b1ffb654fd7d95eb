#include "recording/read/table.h"

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <functional>

#include "base/leaked_singleton.h"
#include "recording/read/in_order.h"
#include "report/json.h"

namespace simple_trace::recording {
namespace {

constexpr size_t kRowsInBatch = 8192;
// Columns are filled one at a time, from as many rows as stay in the cache.
constexpr size_t kRowsInChunk = 128;
constexpr size_t kMostRowsHeld = 1 << 17;

// With the same replacements as in JSON.
std::string valid_utf8(std::string_view text) {
  return Json::parse(json_text(text)).get<std::string>();
}

}  // namespace

struct TableReader::Row {
  const Op* op = nullptr;
  ThreadId thread;
  int64_t index = 0;
  int64_t depth = 0;
  int64_t time_ns = 0;
  int64_t duration_ns = 0;
  Where where;
  Symbol group;
  bool returned = false;
  bool fell_back_to_cpu = false;
  std::string error;
  // The rest is about the first tensor among the results. Without one, it is all empty.
  Symbol dtype;
  Symbol device;
  Symbol parameter;
  Symbol role;
  std::vector<int64_t> shape;
  std::optional<stats::Summary> summary;
  std::array<char, 16> hash{};  // zeros if there is none

  void take(const ReadEvent& end) {
    const Call& call = *end.call;
    std::tie(op, thread, index, depth, time_ns, duration_ns, where, group, fell_back_to_cpu) =
        std::tie(call.op, call.thread, call.index, call.depth, call.time_ns, call.duration_ns,
                 call.where, call.group.name, call.fell_back_to_cpu);
    returned = end.returned();
    error = call.raised ? valid_utf8(call.message()) : std::string();
    const Value* first = std::ranges::find(call.results, Value::Kind::Tensor, &Value::kind);
    const TensorInfo& tensor = returned && first != call.results.end()
                                   ? first->tensor
                                   : leaked_singleton([] { return TensorInfo(); });
    std::tie(dtype, device, parameter, role, shape, summary) =
        std::tie(tensor.dtype, tensor.device, tensor.parameter, tensor.role, tensor.shape,
                 tensor.stats.summary);
    hash = {};
    if (tensor.stats.hash) fmt::format_to(hash.data(), "{:016x}", *tensor.stats.hash);
  }
};

// Those of one recording.
struct TableReader::Rows {
  explicit Rows(const std::filesystem::path& path) : reader(path) {}

  static size_t fill(Row& row, const ReadEvent& end) {
    row.take(end);
    return 1;
  }

  Reader reader;
  InOrder<Row, fill> in_order{reader, kMostRowsHeld};
};

TableReader::TableReader(std::vector<std::filesystem::path> paths)
    : paths_(std::move(paths)), chunk_(kRowsInChunk) {
  add({});
}

TableReader::~TableReader() = default;

size_t TableReader::next_batch() {
  for (Column& column : columns_) column.clear();
  size_t count = 0;
  while (count < kRowsInBatch && (rows_ || next_path_ < paths_.size())) {
    if (!rows_) {
      path_ = Symbol(paths_[next_path_].native());
      rows_ = std::make_unique<Rows>(paths_[next_path_++]);
    }
    size_t taken = 0;
    for (; taken < chunk_.size(); ++taken) {
      Row* row = rows_->in_order.next();
      if (row == nullptr) break;
      std::swap(chunk_[taken], *row);
    }
    add(std::span(chunk_).first(taken));
    count += taken;
    if (taken == chunk_.size()) continue;
    std::ranges::move(rows_->reader.warnings(), std::back_inserter(warnings_));
    rows_ = nullptr;
  }
  return count;
}

void TableReader::add(std::span<const Row> rows) {
  using Number = std::optional<int64_t>;
  using stats::Summary;
  size_t next = 0;
  const auto column = [&](std::string_view name, const auto& cell) {
    if (next == columns_.size()) columns_.emplace_back(name);
    columns_[next++].add(rows, cell);
  };
  const auto number = [&](std::string_view name, const auto& cell, Number unknown = {}) {
    column(name, [&](const Row& row) {
      const int64_t value = std::invoke(cell, row);
      return value != unknown ? Number(value) : Number();
    });
  };
  const auto text = [&](std::string_view name, const auto& cell) {
    std::pair<Symbol, std::string_view> last;
    column(name, [&](const Row& row) {
      if (const Symbol symbol = std::invoke(cell, row); symbol != last.first)
        last = {symbol, as_utf8(symbol)};
      return last.second;
    });
  };
  number("rank", [](const Row& row) { return row.thread.rank; }, process::kNoRank);
  number("pid", [](const Row& row) { return row.thread.pid; });
  number("tid", [](const Row& row) { return row.thread.tid; });
  number("index", &Row::index);
  number("depth", &Row::depth);
  number("step", [](const Row& row) { return row.where.has_step() ? row.where.step : -1; }, -1);
  text("op", [](const Row& row) { return row.op->name; });
  text("kernel", [](const Row& row) { return row.op->kernel; });
  column("phase", [](const Row& row) { return row.where.phase_name(); });
  text("module", [](const Row& row) { return row.where.site->module; });
  text("node", [](const Row& row) { return row.where.node; });
  text("label", [](const Row& row) { return row.where.label; });
  text("group", &Row::group);
  text("file", [](const Row& row) { return row.where.site->file; });
  number("line", [](const Row& row) { return row.where.site->line; }, 0);
  text("caller_file", [](const Row& row) { return row.where.site->caller_file; });
  number("caller_line", [](const Row& row) { return row.where.site->caller_line; }, 0);
  text("forward_file", [](const Row& row) { return row.where.forward->file; });
  number("forward_line", [](const Row& row) { return row.where.forward->line; }, 0);
  number("time_ns", &Row::time_ns);
  number("duration_ns", &Row::duration_ns, kUntimed);
  column("returned", [](const Row& row) { return row.returned; });
  column("fell_back_to_cpu", [](const Row& row) { return row.fell_back_to_cpu; });
  column("error", [](const Row& row) { return std::string_view(row.error); });
  text("dtype", &Row::dtype);
  column("shape", [](const Row& row) { return row.dtype.empty() ? nullptr : &row.shape; });
  text("device", &Row::device);
  text("parameter", &Row::parameter);
  text("role", &Row::role);
  for (const auto& statistic :
       {std::pair("norm", &Summary::norm), std::pair("min", &Summary::min),
        std::pair("max", &Summary::max), std::pair("mean", &Summary::mean)}) {
    column(statistic.first, [&](const Row& row) {
      return row.summary ? *row.summary.*statistic.second : double{NAN};
    });
  }
  for (const auto& count : {std::pair("nan", &Summary::nan), std::pair("posinf", &Summary::posinf),
                            std::pair("neginf", &Summary::neginf)}) {
    number(
        count.first, [&](const Row& row) { return row.summary ? *row.summary.*count.second : -1; },
        -1);
  }
  column("hash", [](const Row& row) {
    return std::string_view(row.hash.data(), row.hash[0] != 0 ? row.hash.size() : 0);
  });
  text("recording", [&](const Row& /*row*/) { return path_; });
}

std::string_view TableReader::as_utf8(Symbol symbol) {
  if (symbol.empty()) return {};
  if (symbol.id() >= valid_texts_.size()) valid_texts_.resize(2 * size_t{symbol.id()});
  Symbol& valid = valid_texts_[symbol.id()];
  if (valid.empty()) valid = Symbol(valid_utf8(symbol.text()));
  return valid.text();
}

}  // namespace simple_trace::recording
