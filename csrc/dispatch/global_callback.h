#pragma once

#include <ATen/record_function.h>

#include <utility>

#ifndef NDEBUG
#error "Compile with -DNDEBUG, as torch is: at::RecordFunction's layout depends on it."
#endif

namespace simple_trace::dispatch {

// A process-wide RecordFunction callback that is registered only while it is on.
class GlobalCallback {
 public:
  explicit GlobalCallback(const at::RecordFunctionCallback& callback) : callback_(callback) {}

  void set(bool on) {
    if (on && handle_ == at::INVALID_CALLBACK_HANDLE) {
      handle_ = at::addGlobalCallback(callback_);
    } else if (!on && handle_ != at::INVALID_CALLBACK_HANDLE) {
      at::removeCallback(std::exchange(handle_, at::INVALID_CALLBACK_HANDLE));
    }
  }

 private:
  at::RecordFunctionCallback callback_;
  at::CallbackHandle handle_ = at::INVALID_CALLBACK_HANDLE;
};

}  // namespace simple_trace::dispatch
