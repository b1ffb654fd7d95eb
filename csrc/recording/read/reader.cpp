#include "recording/read/reader.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

#include "base/leaked_singleton.h"
#include "base/text.h"
#include "event/source_lines.h"
#include "recording/read/stream_reader.h"
#include "report/report.h"
#include "stats/hash.h"

namespace simple_trace::recording {
namespace {

std::optional<uint64_t> hash_of_zeros(int64_t count) {
  return static_cast<uint64_t>(count) * stats::kTermOfZero;
}

// In the formats 1 and 2, the term of a zero depends on its position.
std::optional<uint64_t> old_hash_of_zeros(int64_t count) {
  constexpr int64_t kBlock = 2048;
  constexpr int64_t kMostZeros = int64_t{1} << 26;
  if (count >= kMostZeros) return std::nullopt;
  const auto sum = [](int64_t begin, int64_t end) {
    uint64_t hash = 0;
    for (int64_t index = begin; index < end; ++index) hash += mix(stats::position_key(index));
    return hash;
  };
  const std::lock_guard lock(process::mutex());
  auto& of_blocks = leaked_singleton([] { return std::vector<uint64_t>{0}; });
  const int64_t blocks = count / kBlock;
  for (int64_t next = std::ssize(of_blocks); next <= blocks; ++next)
    of_blocks.push_back(of_blocks.back() + sum((next - 1) * kBlock, next * kBlock));
  return of_blocks[blocks] + sum(blocks * kBlock, count);
}

// A block begins by repeating the calls that are still open, outermost first.
std::optional<CallId> first_call_in(BlockIndex& index, const Stream& stream, size_t block) {
  const ReadOptions options;
  MemoryBudget budget;
  StreamExtras extras;
  StreamReader reader(index, stream, 0, block, options, budget, extras);
  return reader.advance() ? std::optional(CallId::of(*reader.event().call)) : std::nullopt;
}

// A block that begins with an earlier call of the same thread, or else the first. It is the last
// such block unless threads have shared the stream.
size_t block_before(BlockIndex& index, const Stream& stream, const CallId& call) {
  size_t before = 0;
  for (size_t step = std::bit_floor(stream.blocks.size()); step > 0; step /= 2) {
    if (before + step >= stream.blocks.size()) continue;
    const std::optional<CallId> first = first_call_in(index, stream, before + step);
    if (first && first->thread == call.thread && first->index < call.index) before += step;
  }
  return before;
}

size_t first_block_to_read(BlockIndex& index, const Stream& stream, const ReadOptions& options) {
  // The very last block may hold nothing but late statistics.
  if (options.only_ends) return stream.blocks.size() - std::min<size_t>(2, stream.blocks.size());
  if (options.from_ns) {
    const auto later =
        std::ranges::upper_bound(stream.blocks, *options.from_ns, {}, &BlockEntry::time_ns);
    return std::max<ptrdiff_t>(later - stream.blocks.begin(), 1) - 1;
  }
  const size_t block = options.from_call ? block_before(index, stream, *options.from_call) : 0;
  // Its first call may enclose the one that is wanted, and a repeated call is not whole.
  const auto first = block > 0 ? first_call_in(index, stream, block) : std::nullopt;
  return first ? block_before(index, stream, *first) : 0;
}

}  // namespace

struct Reader::State {
  struct Unread {
    size_t group;  // of the files that are merged together
    int64_t start_ns;
    BlockIndex* index;
    const Stream* stream;
  };

  ReadOptions options;
  std::deque<BlockIndex> indexes{};
  std::vector<Unread> streams{};
  Details details{};
  StreamExtras extras{};
  MemoryBudget budget{};
  // Streams are opened only when their time comes, and closed at their end.
  uint32_t next_stream = 0;
  size_t blocks_of_closed_streams = 0;
  std::unique_ptr<StreamReader> current{};
  std::vector<std::unique_ptr<StreamReader>> waiting{};  // a heap, earliest first

  static bool is_later(const std::unique_ptr<StreamReader>& a,
                       const std::unique_ptr<StreamReader>& b) {
    return std::pair(a->event().time_ns, a->event().stream) >
           std::pair(b->event().time_ns, b->event().stream);
  }

  void wait(std::unique_ptr<StreamReader> stream) {
    waiting.push_back(std::move(stream));
    std::ranges::push_heap(waiting, is_later);
  }

  [[nodiscard]] bool next_stream_is_due(const StreamReader* earliest) const {
    if (next_stream == streams.size()) return false;
    const Unread& next = streams[next_stream];
    return earliest == nullptr || (next.start_ns <= earliest->event().time_ns &&
                                   next.group == streams[earliest->event().stream].group);
  }

  std::unique_ptr<StreamReader> open_next_stream() {
    const Unread& next = streams[next_stream];
    if (next_stream > 0 && streams[next_stream - 1].group != next.group) {
      for (BlockIndex& index : indexes) index.close_file();
    }
    return std::make_unique<StreamReader>(*next.index, *next.stream, next_stream++,
                                          first_block_to_read(*next.index, *next.stream, options),
                                          options, budget, extras);
  }

  [[nodiscard]] bool current_is_earliest() const {
    return !next_stream_is_due(current.get()) &&
           (waiting.empty() || !is_later(current, waiting.front()));
  }
};

Reader::Reader(const std::vector<std::filesystem::path>& paths, const ReadOptions& options)
    : state_(new State{options}) {
  State& state = *state_;
  uint32_t details = 0;
  for (const std::filesystem::path& path : paths) {
    const size_t group = state.indexes.size() / kMostMerged;
    BlockIndex& index = state.indexes.emplace_back(path);
    if (group > 0) index.close_file();
    for (const Stream& stream : index.streams)
      state.streams.push_back({group, stream.blocks.front().time_ns, &index, &stream});
    details |= index.detail_bits;
  }
  for (int bit = 0; bool* flag : detail_flags(state.details)) *flag = (details >> bit++) % 2 == 1;
  std::ranges::stable_sort(state.streams, {}, [](const State::Unread& unread) {
    return std::pair(unread.group, unread.start_ns);
  });
  if (const auto start = start_ns()) note_start_of_run(*start);
}

Reader::~Reader() = default;

void Reader::want_values(WantsValues wants) {
  state_->options.wants_values = std::move(wants);
}

const ReadEvent* Reader::next() {
  State& state = *state_;
  if (state.extras.has_met_damage && state.options.ends_at_damage) return nullptr;
  if (state.current && state.current->advance()) {
    if (state.current_is_earliest()) [[likely]]
      return &state.current->event();
    state.wait(std::move(state.current));
  } else if (state.current) {
    state.blocks_of_closed_streams += std::exchange(state.current, {})->blocks_read();
  }
  while (state.next_stream_is_due(state.waiting.empty() ? nullptr : state.waiting.front().get())) {
    auto stream = state.open_next_stream();
    if (stream->advance()) state.wait(std::move(stream));
  }
  if (state.waiting.empty()) return nullptr;
  std::ranges::pop_heap(state.waiting, State::is_later);
  state.current = std::move(state.waiting.back());
  state.waiting.pop_back();
  return &state.current->event();
}

std::optional<LiveStorages> Reader::take_live_storages(int64_t before_ns) {
  auto& lists = state_->extras.live_storages;
  if (lists.empty() || lists.begin()->first >= before_ns) return std::nullopt;
  auto oldest = lists.extract(lists.begin());
  return LiveStorages{oldest.key(), std::move(oldest.mapped())};
}

const std::filesystem::path& Reader::path() const {
  return state_->indexes.front().path();
}

std::optional<int64_t> Reader::start_ns() const {
  if (state_->streams.empty()) return std::nullopt;
  return std::ranges::min(state_->streams, {}, &State::Unread::start_ns).start_ns;
}

std::optional<int64_t> Reader::newest_block_ns() const {
  std::optional<int64_t> newest;
  for (const State::Unread& unread : state_->streams)
    newest = std::max(newest, std::optional(unread.stream->blocks.back().time_ns));
  return newest;
}

const Details& Reader::details() const {
  return state_->details;
}

HashKind Reader::hash_kind() const {
  const bool is_old = std::ranges::any_of(state_->indexes, &BlockIndex::has_old_hash);
  return {is_old ? old_hash_of_zeros : hash_of_zeros};
}

int Reader::rank() const {
  const auto& streams = state_->indexes.front().streams;
  return streams.empty() ? process::kNoRank : streams.back().thread.rank;
}

bool Reader::trimmed() const {
  return std::ranges::any_of(state_->indexes, &BlockIndex::trimmed);
}

double Reader::progress() const {
  size_t read =
      state_->blocks_of_closed_streams + (state_->current ? state_->current->blocks_read() : 0);
  for (const auto& stream : state_->waiting) read += stream->blocks_read();
  size_t blocks = 0;
  for (const BlockIndex& index : state_->indexes) blocks += index.blocks;
  return static_cast<double>(read) / static_cast<double>(std::max<size_t>(1, blocks));
}

const std::vector<GapCount>& Reader::gaps() const {
  return state_->extras.gaps;
}

const std::deque<ExceptionEvent>& Reader::exceptions() const {
  return state_->extras.exceptions;
}

bool Reader::has_dropped_exceptions() const {
  return state_->extras.has_dropped_exceptions;
}

const std::set<std::string>& Reader::ignored_lines() const {
  return state_->extras.ignored_lines;
}

bool Reader::has_stopped() const {
  return std::ranges::any_of(state_->indexes,
                             [](const BlockIndex& index) { return index.manifest.has_stopped; });
}

bool Reader::is_whole() const {
  return !has_stopped() && std::ranges::none_of(state_->indexes, [](const BlockIndex& index) {
    return index.cut || index.damaged() > 0;
  });
}

Coverage Reader::coverage() const {
  Coverage coverage;
  for (const BlockIndex& index : state_->indexes) {
    const auto lose = [&](std::string_view what) {
      coverage.lose(fmt::format("{}{}: fetch another copy, or record again",
                                quote(index.path().native()), what));
    };
    if (index.cut) {
      lose(" is cut short, and was read up to the cut");
    } else if (index.has_damaged_header) {
      lose(" has a damaged header");
    }
    if (const size_t blocks = index.damaged(); blocks > 0)
      lose(fmt::format(": skipped {} damaged block{}", blocks, blocks == 1 ? "" : "s"));
    coverage.add(index.manifest.coverage);
    if (index.trimmed && (!index.has_manifest() || !index.manifest.keep.empty())) {
      coverage.skip(fmt::format("keep={} dropped the oldest calls", index.manifest.keep));
    } else if (index.trimmed && index.manifest.coverage.losses().empty()) {
      lose(" has lost its oldest calls");
    }
  }
  const bool predates_manifests = std::ranges::none_of(state_->indexes, &BlockIndex::has_manifest);
  if (details().intermittent && predates_manifests)
    coverage.skip("steps= or signal= left out a part of the run");
  return coverage;
}

std::vector<std::string> Reader::warnings(bool with_gaps) const {
  const Coverage lacking = coverage();
  std::vector<std::string> all(lacking.losses().begin(), lacking.losses().end());
  if (with_gaps) std::ranges::transform(gaps(), std::back_inserter(all), gap_text);
  return all;
}

}  // namespace simple_trace::recording
