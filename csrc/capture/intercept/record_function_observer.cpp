#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <optional>

#include "base/leaked_singleton.h"
#include "capture/global_callback.h"
#include "capture/intercept/calls.h"
#include "capture/intercept/key.h"
#include "capture/intercept/thread_tags.h"
#include "capture/locate/nodes.h"
#include "capture/watch/training_watch.h"
#include "session/switches.h"

namespace simple_trace::capture {
namespace {

struct CaughtOp final : at::ObserverContext {
  RunningCall* running = nullptr;
  int exceptions_before = std::uncaught_exceptions();
  std::optional<KeyState> key_to_restore;
};

// It runs for every op, and nearly all differ at their second letter.
bool is_node(const char* event) {
  return event[0] == kNodeEvent[0] && event[1] == kNodeEvent[1] &&
         std::string_view(event).starts_with(kNodeEvent);
}

// This also runs for every op, and comparing whole names would first measure their length.
bool is_unboxable(const at::RecordFunction& event, const char* name) {
  for (const char letter : kUnboxableOp) {
    if (*name++ != letter) return false;
  }
  return *name == '\0' && event.overload_name() == kUnboxableOverload;
}

void release_node() {
  ThreadState* thread = traced_thread();
  if (thread == nullptr) return;
  thread->for_each_layer([thread] {
    const std::shared_ptr<ThreadSink> sink = thread->sink();
    if (!sink || !sink->session().needs.explanations) return;
    try {
      const at::Tensor* leaf = node_ends(*thread, /*failed=*/std::uncaught_exceptions() > 0);
      if (leaf != nullptr && sink->session().needs.details.training && !is_muted(*thread))
        TrainingWatch::note_gradient(*thread, *sink, *leaf);
    } catch (const std::exception& failure) {
      stop_after_failure(sink->session(), failure.what());
    }
  });
}

[[gnu::noinline]] std::unique_ptr<at::ObserverContext> catch_op(const at::RecordFunction& event,
                                                                KeyState key) {
  ThreadState* thread = traced_thread();
  // An op that the user hides goes on to enter(), which notes that.
  if (thread == nullptr || (is_muted(*thread) && !thread->is_muted_by_user())) return {};
  const auto name = event.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op) return {};

  // A boxed call shows its caller's whole stack, with the arguments last.
  const c10::ArrayRef<c10::IValue> stack(event.inputs().data(), event.inputs().size());
  const size_t count = std::min(stack.size(), op->schema().arguments().size());
  const auto arguments = stack.slice(stack.size() - count);
  auto caught = std::make_unique<CaughtOp>();
  caught->running = enter(*thread, *op, keys_of(arguments), arguments);
  if (caught->running == nullptr) return {};
  // Activate the key so that nested ops take the fallback. It stays active unless it is suppressed.
  if (key.excluded || thread->key_is_suppressed) caught->key_to_restore = key;
  KeyState{.included = true}.set();
  return caught;
}

std::unique_ptr<at::ObserverContext> see_event(const at::RecordFunction& event) {
  const char* name = event.name();
  if (is_node(name)) {
    node_begins();
    return {};
  }
  const KeyState key = KeyState::get();
  return key.is_active() && !is_unboxable(event, name) ? nullptr : catch_op(event, key);
}

void release_op(const at::RecordFunction& event, at::ObserverContext* context) {
  if (context == nullptr) {
    if (is_node(event.name())) release_node();
    return;
  }
  const auto& caught = static_cast<const CaughtOp&>(*context);
  if (caught.key_to_restore) caught.key_to_restore->set();
  if (std::uncaught_exceptions() > caught.exceptions_before) {
    return leave_raising(*caught.running, nullptr);
  }
  const c10::ArrayRef<c10::IValue> stack(event.outputs());
  leave_after_waiting(*caught.running,
                      stack.slice(stack.size() - std::min(stack.size(), event.num_outputs())));
}

}  // namespace

void set_observer(bool on) {
  GlobalCallback& callback = leaked_singleton([] {
    return GlobalCallback(at::RecordFunctionCallback(see_event, release_op)
                              .needsInputs(true)
                              .needsOutputs(true)
                              .scopes({at::RecordScope::FUNCTION}));
  });
  callback.set(on);
}

}  // namespace simple_trace::capture
