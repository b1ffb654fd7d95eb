#include "capture/intercept/thread_marks.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <ranges>

#include "capture/global_callback.h"

namespace simple_trace::capture {
namespace {

static_assert(at::INVALID_CALLBACK_HANDLE == 0, "ThreadState starts its marks at 0");
constexpr uint64_t kMarkOfNoThread = UINT64_MAX;

// These are never called. Their addresses distinguish the marks from all other callbacks.
std::unique_ptr<at::ObserverContext> mute_mark(const at::RecordFunction& /*event*/) {
  return {};
}
void thread_mark(const at::RecordFunction& /*event*/, at::ObserverContext* /*context*/) {}

auto own_marks() {
  return at::get_record_function_tls_().sorted_tls_callbacks_ |
         std::views::filter(
             [](const auto& entry) { return entry.callback_.end() == thread_mark; }) |
         std::views::transform([](const auto& entry) { return entry.handle_; });
}

bool thread_has_mark(uint64_t mark) {
  return std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_,
                             [mark](const auto& entry) { return entry.handle_ == mark; });
}

}  // namespace

uint64_t mark_thread() {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return kMarkOfNoThread;
  at::CallbackHandle& mark = thread->this_thread_mark;
  if (!thread_has_mark(mark)) {
    if (!callbacks_can_change()) return kMarkOfNoThread;
    mark = at::addThreadLocalCallback(
        at::RecordFunctionCallback(nullptr, thread_mark).scopes({at::RecordScope::BUILD_FEATURE}));
  }
  return mark;
}

std::vector<uint64_t> thread_marks() {
  auto marks = own_marks();
  return {marks.begin(), marks.end()};
}

uint64_t newest_thread_mark() {
  auto marks = own_marks();
  return marks.empty() ? 0 : marks.back();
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
  // Its mark may be that of another task.
  if (thread.has_task_scopes) [[unlikely]]
    return thread.is_muted();
  return thread.is_muted() ||
         std::ranges::any_of(
             at::get_record_function_tls_().sorted_tls_callbacks_,
             [](const auto& entry) { return entry.callback_.start() == mute_mark; });
}

}  // namespace simple_trace::capture
