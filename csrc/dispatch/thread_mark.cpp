#include "dispatch/thread_mark.h"

#include <ATen/record_function.h>

#include <algorithm>

namespace simple_trace::dispatch {

uint64_t mark_thread() {
  static thread_local at::CallbackHandle mark = at::INVALID_CALLBACK_HANDLE;
  if (!thread_has_mark(mark)) {
    mark = at::addThreadLocalCallback(
        at::RecordFunctionCallback(nullptr).scopes({at::RecordScope::BUILD_FEATURE}));
  }
  return mark;
}

bool thread_has_mark(uint64_t mark) {
  return std::ranges::any_of(at::get_record_function_tls_().sorted_tls_callbacks_,
                             [mark](const auto& entry) { return entry.handle_ == mark; });
}

}  // namespace simple_trace::dispatch
