#pragma once

#include <memory>

#include "base/call_clock.h"
#include "capture/collectors/dumps/snapshot_store.h"
#include "capture/describe/describer.h"
#include "capture/locate/locator.h"

namespace simple_trace::capture {

// The ops that are running on one thread, and the caches that serve them.
struct ThreadCalls final : ThreadState::Part {
  static constexpr auto kSlot = ThreadState::kRunningCalls;

  Operators operators;
  Describer describer;
  Digest results;
  CallClock clock;
  Locator locator;
  std::unique_ptr<RunningCall> outermost;
  RunningCall* top = nullptr;
  bool debugger_has_raised = false;

  [[gnu::always_inline]] RunningCall& push(ThreadState& thread) {
    std::unique_ptr<RunningCall>& next = top != nullptr ? top->child : outermost;
    if (!next) [[unlikely]]
      next = make_call(thread);
    return *(top = next.get());
  }

  [[gnu::always_inline]] void pop() {
    if (top->has_collected) release_collected();
    top->written.clear();
    if (top->sink != nullptr) top->sink->end();
    top->sink = nullptr;
    top->own_sink = nullptr;
    top = top->parent;
    if (top == nullptr) operators.release_outdated();
  }

 private:
  [[gnu::noinline]] std::unique_ptr<RunningCall> make_call(ThreadState& thread) const {
    auto made = std::make_unique<RunningCall>();
    std::tie(made->thread, made->layer, made->parent) = std::tuple(&thread, thread.layer(), top);
    return made;
  }

  [[gnu::noinline]] void release_collected() const {
    top->has_collected = false;
    if (top->has_snapshot) end_snapshot(*top);
    top->unread.clear();
    if (top->touch.kind != Touch::None) top->touch = {};
    top->freed.clear();
    top->nested_error.clear();
  }
};

}  // namespace simple_trace::capture
