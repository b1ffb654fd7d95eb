#include "recording/read/whole_calls.h"

#include <map>
#include <utility>

#include "base/text.h"

namespace simple_trace::recording {
namespace {

// Enough to fill a screen.
constexpr size_t kNeighboursBefore = 12;
constexpr size_t kNeighboursAfter = 6;

WholeCall whole_at(const ReadEvent& end) {
  return {*end.call, end.returned(), end.time_ns};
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

Excerpt read_excerpt(const std::filesystem::path& path, const CallId& id) {
  Reader reader(path, {.from_call = id});
  std::optional<Excerpt> found;
  while (const ReadEvent* event = reader.next()) {
    const Call& call = *event->call;
    if (event->kind == ReadEvent::Kind::CallInto || call.thread != id.thread) continue;
    if (call.index == id.index) found = {whole_at(*event), std::nullopt};
    if (!found || call.depth > 0) continue;
    if (call.index < id.index) found->outermost = call;
    break;
  }
  if (!found) throw Refusal(quote(path.native()) + " changed while it was read: copy it first");
  return *std::move(found);
}

std::optional<Neighbourhood> Neighbourhood::find(const std::filesystem::path& path,
                                                 std::string_view index) {
  struct Thread {
    std::deque<uint64_t> top_level;
    std::vector<uint64_t> open;
  };
  const auto [name, number] = CallId::parts_of(index);
  std::map<ThreadId, Thread> threads;
  std::optional<Neighbourhood> found;
  size_t after = 0;
  Reader reader(path, {.wants_values = [](const Op& /*op*/) { return false; }});
  while (const ReadEvent* event = reader.next()) {
    const Call& call = *event->call;
    if (found ? call.thread != found->call.thread : call.thread.name.text() != name) continue;
    Thread& thread = threads[call.thread];
    if (event->kind != ReadEvent::Kind::CallInto) {
      thread.open.pop_back();
      continue;
    }
    if (thread.open.empty()) {
      if (found && after++ == kNeighboursAfter) {
        found->end = call.index;
        break;
      }
      if (thread.top_level.size() > kNeighboursBefore) thread.top_level.pop_front();
      thread.top_level.push_back(call.index);
    }
    thread.open.push_back(call.index);
    if (number && std::cmp_equal(call.index, *number))
      found = {CallId::of(call), thread.open, thread.top_level.front()};
  }
  return found;
}

}  // namespace simple_trace::recording
