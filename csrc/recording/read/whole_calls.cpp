#include "recording/read/whole_calls.h"

#include <algorithm>

#include "base/text.h"

namespace simple_trace::recording {
namespace {

constexpr size_t kMaxHeldValues = 500'000;

constexpr size_t kNeighbours = 6;
// Calls further before the one sought are not worth copying.
constexpr uint64_t kFarthestNeighbour = 2000;

size_t weight_of(const Call& call) {
  return 1 + call.arguments.size() + call.results.size();
}

struct Search {
  CallId id;
  Excerpt excerpt{};
  bool found = false;
  size_t after = 0;

  void add(const ReadEvent& event) {
    const Call& call = *event.call;
    if (call.thread != id.thread || is_complete()) return;
    const auto whole = [&] {
      return WholeCall{call, event.kind == ReadEvent::Kind::StepOut && !call.raised, event.time_ns};
    };
    std::vector<WholeCall>& around = excerpt.around;
    if (call.index == id.index) {
      found = true;
      around.push_back(excerpt.whole = whole());
    } else if (found && call.index < id.index) {
      if (call.depth == 0) excerpt.outermost = call;
      around.push_back(whole());
    } else if (call.depth == 0 && call.index + kFarthestNeighbour > id.index) {
      if (!found && around.size() == kNeighbours) around.erase(around.begin());
      around.push_back(whole());
      after += found ? 1 : 0;
    }
  }
  [[nodiscard]] bool is_complete() const { return after == kNeighbours; }
};

}  // namespace

std::optional<WholeCall> CallsInOrder::next() {
  const auto can_release = [&] {
    return !ended_.empty() && (held_values_ > kMaxHeldValues ||
                               std::ranges::none_of(open_by_stream_, [&](const auto& open) {
                                 return open.second.front() < ended_.begin()->first;
                               }));
  };
  while (!can_release()) {
    const ReadEvent* event = reader_.next();
    if (event == nullptr) return std::nullopt;
    std::vector<uint64_t>& open = open_by_stream_[event->stream];
    if (event->kind == ReadEvent::Kind::CallInto) {
      open.push_back(begun_++);
      continue;
    }
    const Call& call = *event->call;
    ended_[open.back()] = {call, event->kind == ReadEvent::Kind::StepOut && !call.raised,
                           event->time_ns};
    held_values_ += weight_of(call);
    open.pop_back();
    if (open.empty()) open_by_stream_.erase(event->stream);
  }
  WholeCall whole = std::move(ended_.extract(ended_.begin()).mapped());
  held_values_ -= weight_of(whole.call);
  return whole;
}

std::vector<Excerpt> find_excerpts(const std::filesystem::path& path, std::span<const CallId> ids) {
  std::vector<Search> searches;
  for (const CallId& id : ids) searches.push_back({id});
  Reader reader(path);
  while (!std::ranges::all_of(searches, &Search::is_complete)) {
    const ReadEvent* event = reader.next();
    if (event == nullptr) break;
    if (event->kind == ReadEvent::Kind::CallInto) continue;
    for (Search& search : searches) search.add(*event);
  }
  std::vector<Excerpt> excerpts;
  for (Search& search : searches) {
    if (!search.found) search.excerpt.around.clear();
    std::ranges::sort(search.excerpt.around, {},
                      [](const WholeCall& one) { return one.call.index; });
    excerpts.push_back(std::move(search.excerpt));
  }
  return excerpts;
}

std::vector<Excerpt> read_excerpts(const std::filesystem::path& path, std::span<const CallId> ids) {
  std::vector<Excerpt> excerpts = find_excerpts(path, ids);
  if (std::ranges::any_of(excerpts, [](const Excerpt& one) { return one.around.empty(); }))
    throw Refusal(quote(path.native()) + " changed while it was read: copy it first");
  return excerpts;
}

}  // namespace simple_trace::recording
