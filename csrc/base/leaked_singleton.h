#pragma once

#include <atomic>
#include <memory>
#include <type_traits>

namespace simple_trace {

// The value that this lambda makes at its first use. It is never destroyed, since other threads may
// run ops during exit.
//
// Use it in place of a function's static variable. The compiler locks such a variable while it is
// initialised, and a child that is forked at that moment waits for the lock forever. Here, threads
// that race each make a value, and all get the one that was finished first.
template <class Make>
  requires std::is_empty_v<Make>  // a lambda's own type is what tells its value from the others
auto& leaked_singleton(Make make) {
  using Value = std::invoke_result_t<Make>;
  static constinit std::atomic<Value*> kept{nullptr};
  Value* value = kept.load(std::memory_order_acquire);
  if (value == nullptr) [[unlikely]] {
    std::unique_ptr<Value> made(new Value(make()));
    if (kept.compare_exchange_strong(value, made.get())) value = made.release();
  }
  return *value;
}

// The process's only instance of this class.
template <class Value>
Value& leaked_singleton() {
  return leaked_singleton([] { return Value(); });
}

}  // namespace simple_trace
