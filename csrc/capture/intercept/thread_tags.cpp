#include "capture/intercept/thread_tags.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <atomic>

#include "capture/global_callback.h"

namespace simple_trace::capture {
namespace {

static_assert(at::INVALID_CALLBACK_HANDLE == 0, "ThreadState starts its tags at 0");
constexpr uint64_t kTagOfNoThread = UINT64_MAX;

std::atomic<bool> any_thread_was_muted{false};

// These are never called. Their addresses distinguish the tags from all other callbacks.
std::unique_ptr<at::ObserverContext> mute_tag(const at::RecordFunction& /*event*/) {
  return {};
}
void thread_tag(const at::RecordFunction& /*event*/, at::ObserverContext* /*context*/) {}

template <class Visit>
void for_each_thread_tag(const Visit& visit) {
  for (const auto& entry : at::get_record_function_tls_().sorted_tls_callbacks_) {
    if (entry.callback_.end() == thread_tag) visit(entry.handle_);
  }
}

bool thread_has_tag(uint64_t tag) {
  return std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_,
                             [tag](const auto& entry) { return entry.handle_ == tag; });
}

[[gnu::noinline]] bool thread_has_mute_tag() {
  return std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_,
                             [](const auto& entry) { return entry.callback_.start() == mute_tag; });
}

}  // namespace

uint64_t tag_thread() {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return kTagOfNoThread;
  at::CallbackHandle& tag = thread->own_tag;
  if (!thread_has_tag(tag)) {
    if (!callbacks_can_change()) return kTagOfNoThread;
    tag = at::addThreadLocalCallback(
        at::RecordFunctionCallback(nullptr, thread_tag).scopes({at::RecordScope::BUILD_FEATURE}));
  }
  return tag;
}

std::vector<uint64_t> thread_tags() {
  std::vector<uint64_t> tags;
  for_each_thread_tag([&](uint64_t tag) { tags.push_back(tag); });
  return tags;
}

uint64_t newest_thread_tag() {
  uint64_t newest = 0;
  for_each_thread_tag([&](uint64_t tag) { newest = tag; });
  return newest;
}

void mute_launched_work(bool muted) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return;
  at::CallbackHandle& tag = thread->mute_tag;
  if (thread_has_tag(tag) == muted || !callbacks_can_change()) return;
  if (!muted) return at::removeCallback(tag);
  any_thread_was_muted = true;
  tag = at::addThreadLocalCallback(
      at::RecordFunctionCallback(mute_tag).scopes({at::RecordScope::BUILD_FEATURE}));
}

bool is_muted(const ThreadState& thread) {
  // Its tag may be that of another task.
  return thread.is_muted() || (any_thread_was_muted.load(std::memory_order_relaxed) &&
                               !thread.has_task_scopes && thread_has_mute_tag());
}

}  // namespace simple_trace::capture
