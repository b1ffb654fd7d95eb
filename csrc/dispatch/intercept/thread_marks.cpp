#include "dispatch/intercept/thread_marks.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "dispatch/global_callback.h"

namespace simple_trace::dispatch {
namespace {

static_assert(at::INVALID_CALLBACK_HANDLE == 0, "ThreadState starts its marks at 0");
constexpr uint64_t kMarkOfNoThread = UINT64_MAX;

// It is never called. Its address distinguishes the mute marks from all other callbacks.
std::unique_ptr<at::ObserverContext> mute_mark(const at::RecordFunction& /*event*/) {
  return {};
}

}  // namespace

uint64_t mark_thread() {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return kMarkOfNoThread;
  at::CallbackHandle& mark = thread->this_thread_mark;
  if (!thread_has_mark(mark)) {
    if (!callbacks_can_change()) return kMarkOfNoThread;
    mark = at::addThreadLocalCallback(
        at::RecordFunctionCallback(nullptr).scopes({at::RecordScope::BUILD_FEATURE}));
  }
  return mark;
}

bool thread_has_mark(uint64_t mark) {
  return std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_,
                             [mark](const auto& entry) { return entry.handle_ == mark; });
}

void mute_launched_work(bool muted) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return;
  at::CallbackHandle& mark = thread->mute_mark;
  if (thread_has_mark(mark) == muted || !callbacks_can_change()) return;
  if (!muted) return at::removeCallback(mark);
  mark = at::addThreadLocalCallback(
      at::RecordFunctionCallback(mute_mark).scopes({at::RecordScope::BUILD_FEATURE}));
}

bool is_muted(const ThreadState& thread) {
  return thread.is_muted() ||
         std::ranges::any_of(
             at::get_record_function_tls_().sorted_tls_callbacks_,
             [](const auto& entry) { return entry.callback_.start() == mute_mark; });
}

}  // namespace simple_trace::dispatch
