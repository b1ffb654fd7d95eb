#include "recording/calls_in_order.h"

#include <algorithm>

namespace simple_trace::recording {
namespace {

constexpr size_t kMaxHeldValues = 500'000;

size_t weight_of(const Call& call) {
  return 1 + call.arguments.size() + call.results.size();
}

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

}  // namespace simple_trace::recording
