#include "recording/reader.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <utility>

#include "recording/stream_reader.h"
#include "trace/spelling.h"

namespace simple_trace::recording {

struct Reader::State {
  BlockIndex index;
  ReadOptions options;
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
    return next_stream < index.streams.size() &&
           (earliest == nullptr ||
            index.streams[next_stream].blocks.front().time_ns <= earliest->event().time_ns);
  }

  [[nodiscard]] bool current_is_earliest() const {
    return !next_stream_is_due(current.get()) &&
           (waiting.empty() || !is_later(current, waiting.front()));
  }
};

Reader::Reader(const std::filesystem::path& path, const ReadOptions& options)
    : path_(path), state_(new State{BlockIndex(path), options}) {}

Reader::~Reader() = default;

const ReadEvent* Reader::next() {
  State& state = *state_;
  if (state.current && state.current->advance()) {
    if (state.current_is_earliest()) [[likely]]
      return &state.current->event();
    state.wait(std::move(state.current));
  } else if (state.current) {
    state.blocks_of_closed_streams += std::exchange(state.current, {})->blocks_read();
  }
  while (state.next_stream_is_due(state.waiting.empty() ? nullptr : state.waiting.front().get())) {
    auto stream = std::make_unique<StreamReader>(state.index, state.next_stream++, state.options,
                                                 state.budget);
    if (stream->advance()) state.wait(std::move(stream));
  }
  if (state.waiting.empty()) return nullptr;
  std::ranges::pop_heap(state.waiting, State::is_later);
  state.current = std::move(state.waiting.back());
  state.waiting.pop_back();
  return &state.current->event();
}

const Details& Reader::details() const {
  return state_->index.details;
}

int Reader::rank() const {
  const auto& streams = state_->index.streams;
  return streams.empty() ? process::kNoRank : streams.back().thread.rank;
}

bool Reader::trimmed() const {
  return state_->index.trimmed;
}

double Reader::progress() const {
  size_t read =
      state_->blocks_of_closed_streams + (state_->current ? state_->current->blocks_read() : 0);
  for (const auto& stream : state_->waiting) read += stream->blocks_read();
  return static_cast<double>(read) / static_cast<double>(std::max<size_t>(1, state_->index.blocks));
}

const std::vector<GapCount>& Reader::gaps() const {
  return state_->index.gaps;
}

std::vector<std::string> Reader::warnings() const {
  const BlockIndex& index = state_->index;
  const std::string name = quote(path_.native());
  std::vector<std::string> warnings;
  if (index.cut) warnings.push_back(name + " is cut short; everything before the cut was read");
  if (index.damaged() > 0) {
    warnings.push_back(fmt::format("{}: skipped {} damaged block{}", name, index.damaged(),
                                   index.damaged() == 1 ? "" : "s"));
  }
  return warnings;
}

}  // namespace simple_trace::recording
