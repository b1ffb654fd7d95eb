#pragma once

namespace simple_trace {

// The calling thread's T, or null once that has been destroyed: destructors of other thread-locals
// and of statics still run ops after it.
template <class T>
T* per_thread() {
  static thread_local T* instance = nullptr;
  static thread_local bool ended = false;
  if (instance == nullptr && !ended) [[unlikely]] {
    struct Holder {
      T value;
      ~Holder() {
        instance = nullptr;
        ended = true;
      }
    };
    static thread_local Holder holder;
    instance = &holder.value;
  }
  return instance;
}

}  // namespace simple_trace
