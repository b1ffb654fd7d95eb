#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <optional>

#include "base/lasting.h"
#include "dispatch/global_callback.h"
#include "dispatch/intercept/calls.h"
#include "dispatch/intercept/key.h"
#include "dispatch/intercept/thread_marks.h"
#include "dispatch/locate/nodes.h"
#include "dispatch/watch/training_watch.h"
#include "session/switches.h"

namespace simple_trace::dispatch {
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

void release_node() {
  ThreadState* thread = traced_thread();
  const std::shared_ptr<Lane> lane = thread != nullptr ? thread->lane() : nullptr;
  if (!lane || !lane->session().needs.explanations) return;
  try {
    const at::Tensor* leaf = node_ends(*thread, /*failed=*/std::uncaught_exceptions() > 0);
    if (leaf != nullptr && lane->session().needs.details.training && !is_muted(*thread))
      TrainingWatch::note_gradient(*thread, *lane, *leaf);
  } catch (const std::exception& failure) {
    stop_after_failure(lane->session(), failure.what());
  }
}

std::unique_ptr<at::ObserverContext> catch_op(const at::RecordFunction& event) {
  const char* event_name = event.name();
  if (is_node(event_name)) {
    node_begins();
    return {};
  }
  const KeyState key = KeyState::get();
  if (key.up() && !(event_name == kUnboxableOp && event.overload_name() == kUnboxableOverload))
    return {};
  ThreadState* thread = traced_thread();
  if (thread == nullptr || is_muted(*thread)) return {};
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
  // Raise the key so that nested ops take the fallback. It stays up afterwards, unless it is held
  // down.
  if (key.excluded || thread->key_held_down) caught->key_to_restore = key;
  KeyState{.included = true}.set();
  return caught;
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

void set_net(bool on) {
  GlobalCallback& callback = lasting([] {
    return GlobalCallback(at::RecordFunctionCallback(catch_op, release_op)
                              .needsInputs(true)
                              .needsOutputs(true)
                              .scopes({at::RecordScope::FUNCTION}));
  });
  callback.set(on);
}

}  // namespace simple_trace::dispatch
