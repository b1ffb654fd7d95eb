#pragma once

#include <ATen/record_function.h>

#ifndef NDEBUG
#error "Compile with -DNDEBUG, as torch is: at::RecordFunction's layout depends on it."
#endif

namespace simple_trace::capture {

// torch takes one lock for any change to its callbacks, even a thread's own, and does not guard it
// against fork(). This is false, and says so once, in a child that has inherited the lock held.
bool callbacks_can_change();

// A process-wide RecordFunction callback that is registered only while it is on.
class GlobalCallback {
 public:
  explicit GlobalCallback(const at::RecordFunctionCallback& callback) : callback_(callback) {}

  // Call it under process::mutex().
  void set(bool on);

 private:
  at::RecordFunctionCallback callback_;
  at::CallbackHandle handle_ = at::INVALID_CALLBACK_HANDLE;
};

}  // namespace simple_trace::capture
