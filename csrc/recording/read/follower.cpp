#include "recording/read/follower.h"

namespace simple_trace::recording {

bool Follower::poll(const std::filesystem::path& path, bool is_running, const Take& take) {
  Reader reader(path, {.from_ns = from_ns_});
  from_ns_ = reader.newest_block_ns();
  while (const ReadEvent* event = reader.next()) {
    const Call& call = *event->call;
    Thread& thread = threads_[call.thread.tid];
    if (event->kind == ReadEvent::Kind::Unfinished && is_running) {
      thread.unfinished.try_emplace(call.index, call);
    } else if (!(event->kind == ReadEvent::Kind::CallInto ? begin : end)(thread, *event, take)) {
      return false;
    }
  }
  for (const std::string& warning : reader.warnings(/*with_gaps=*/false)) warnings.insert(warning);
  return true;
}

bool Follower::begin(Thread& thread, ReadEvent event, const Take& take) {
  const Call& call = *event.call;
  if (call.index < thread.next_index) return true;
  // `keep` may have dropped their ends between two polls.
  while (!thread.unfinished.empty() && thread.unfinished.rbegin()->second.depth >= call.depth) {
    const auto lost = thread.unfinished.extract(std::prev(thread.unfinished.end()));
    if (!end(thread, {ReadEvent::Kind::Lost, &lost.mapped()}, take)) return false;
  }
  thread.next_index = call.index + 1;
  thread.open.push_back(call.index);
  return take(event);
}

bool Follower::end(Thread& thread, ReadEvent event, const Take& take) {
  if (thread.open.empty() || thread.open.back() != event.call->index) return true;
  thread.open.pop_back();
  const auto begun = thread.unfinished.extract(event.call->index);
  if (!begun) return take(event);
  // The arguments as they were first given have their ids.
  Call whole = *event.call;
  whole.arguments = begun.mapped().arguments;
  event.call = &whole;
  return take(event);
}

}  // namespace simple_trace::recording
