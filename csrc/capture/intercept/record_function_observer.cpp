#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <optional>

#include "base/leaked_singleton.h"
#include "capture/collectors/training/training_watch.h"
#include "capture/global_callback.h"
#include "capture/intercept/calls.h"
#include "capture/intercept/key.h"
#include "capture/intercept/thread_tags.h"
#include "capture/locate/nodes.h"
#include "session/switches.h"

namespace simple_trace::capture {
namespace {

struct CaughtOp final : at::ObserverContext {
  RunningCall* running = nullptr;
  int exceptions_before = std::uncaught_exceptions();
  std::optional<KeyState> key_to_restore;
};

bool is_node(const char* event) {
  return std::string_view(event).starts_with(kNodeEvent);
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
  BoxedValues values(arguments);
  caught->running = enter(*thread, *op, keys_of(arguments), values);
  if (caught->running == nullptr) return {};
  // Activate the key so that nested ops take the fallback. It stays active unless it is suppressed.
  if (key.excluded || thread->key_is_suppressed) caught->key_to_restore = key;
  KeyState{.included = true}.set();
  return caught;
}

std::unique_ptr<at::ObserverContext> see_event(const at::RecordFunction& event) {
  if (is_node(event.name())) {
    node_begins();
    return {};
  }
  const KeyState key = KeyState::get();
  return key.is_active() ? nullptr : catch_op(event, key);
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

std::optional<at::StepCallbacks> callbacks_that_matter(at::RecordScope scope) {
  std::optional<at::StepCallbacks> found = at::getStepCallbacksUnlessEmpty(scope);
  if (found && found->callbacks_.size() == 1 && found->callbacks_.front().start_ == see_event &&
      KeyState::get().is_active()) {
    found.reset();
  }
  return found;
}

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
