#include "recording/read/whole_calls.h"

#include <algorithm>

#include "base/text.h"

namespace simple_trace::recording {
namespace {

constexpr size_t kNeighbours = 6;
// Calls further before the one sought are not worth copying.
constexpr uint64_t kFarthestNeighbour = 2000;

WholeCall whole_at(const ReadEvent& end) {
  return {*end.call, end.returned(), end.time_ns};
}

struct Search {
  CallId id;
  Excerpt excerpt{};
  bool found = false;
  size_t after = 0;

  void add(const ReadEvent& event) {
    const Call& call = *event.call;
    if (call.thread != id.thread || is_complete()) return;
    std::vector<WholeCall>& around = excerpt.around;
    if (call.index == id.index) {
      found = true;
      around.push_back(excerpt.whole = whole_at(event));
    } else if (found && call.index < id.index) {
      if (call.depth == 0) excerpt.outermost = call;
      around.push_back(whole_at(event));
    } else if (call.depth == 0 && call.index + kFarthestNeighbour > id.index) {
      if (!found && around.size() == kNeighbours) around.erase(around.begin());
      around.push_back(whole_at(event));
      after += found ? 1 : 0;
    }
  }
  [[nodiscard]] bool is_complete() const { return after == kNeighbours; }
};

// Where the search for them may begin, if they are on one thread.
std::optional<CallId> farthest_neighbour(std::span<const CallId> ids) {
  if (ids.empty()) return std::nullopt;
  const auto [first, last] = std::ranges::minmax(ids);
  if (first.thread != last.thread || first.index < kFarthestNeighbour) return std::nullopt;
  return CallId{first.thread, first.index - kFarthestNeighbour};
}

}  // namespace

size_t CallsInOrder::fill(WholeCall& whole, const ReadEvent& end) {
  whole = whole_at(end);
  return 1 + whole.call.arguments.size() + whole.call.results.size();
}

std::optional<WholeCall> CallsInOrder::next() {
  WholeCall* whole = calls_.next();
  return whole != nullptr ? std::optional(std::move(*whole)) : std::nullopt;
}

std::vector<Excerpt> find_excerpts(const std::filesystem::path& path, std::span<const CallId> ids) {
  std::vector<Search> searches;
  for (const CallId& id : ids) searches.push_back({id});
  Reader reader(path, {.from_call = farthest_neighbour(ids)});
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
