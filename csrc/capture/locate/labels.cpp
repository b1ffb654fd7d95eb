#include "capture/locate/labels.h"

#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <memory>
#include <vector>

#include "base/leaked_singleton.h"
#include "base/sweep.h"
#include "capture/describe/parameters.h"
#include "capture/global_callback.h"
#include "capture/locate/torchscript.h"
#include "capture/script_errors.h"
#include "session/hooks.h"
#include "session/switches.h"

namespace simple_trace::capture {
namespace {

struct Label {
  Labels labels;
  std::atomic<bool> ended{false};  // perhaps on another thread, or before a label inside it
};

struct ThreadLabels final : ThreadState::Part, OpenStack<Label> {
  static constexpr auto kSlot = ThreadState::kLabels;
};

struct OpenLabel final : at::ObserverContext {
  std::shared_ptr<Label> label = std::make_shared<Label>();
  std::vector<std::shared_ptr<Steps>> steps;  // in which its end is that of an optimizer's step
};

std::unique_ptr<at::ObserverContext> begin_script(ThreadState& thread) {
  Labels labels = current_labels(thread);
  if (!labels.script_class.empty()) return {};
  labels.script_class = running_script_class();
  auto open = std::make_unique<OpenLabel>();
  open->label->labels = labels;
  thread.part<ThreadLabels>().push(open->label);
  return open;
}

// Returns whether it is the optimizer by which the session counts its steps.
bool begins_step_in(Session& session, ThreadState& thread) {
  const PythonHooks* hooks = python_hooks;
  bool counts = false;
  if (hooks == nullptr) return counts;
  try {
    hooks->with_stepping_optimizer(/*with_states=*/true, [&](const SteppingOptimizer& stepping) {
      const void* first = stepping.parameters.empty() ? nullptr : stepping.parameters.front();
      counts = session.steps->optimizer_began(stepping.optimizer, first);
      if (session.needs.explanations && !session.is_idle)
        thread.part<ParameterNames>().name_state_of(stepping);
    });
  } catch (const std::exception& failure) {
    stop_after_failure(session, failure.what());
  }
  return counts;
}

std::unique_ptr<at::ObserverContext> begin_label(const at::RecordFunction& event) {
  ThreadState* thread = ThreadState::current();
  Sessions sessions = active_sessions();
  std::erase_if(sessions, [](const auto& session) { return !session->needs_where; });
  if (thread == nullptr || sessions.empty()) return {};
  if (event.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION) return begin_script(*thread);
  const std::string_view name = event.name();
  const bool already_stepping = current_labels(*thread).in_optimizer_step;
  const bool steps = name.starts_with(kStepLabel);
  auto open = std::make_unique<OpenLabel>();
  open->label->labels = {Symbol::from_program(Symbol::Kind::Label, name), already_stepping || steps,
                         torch::autograd::get_current_node() != nullptr,
                         current_labels(*thread).script_class};
  thread->part<ThreadLabels>().push(open->label);

  for (const auto& session : sessions) {
    if (name.starts_with("Optimizer.")) session->steps->note_training();
    if (steps && !already_stepping && begins_step_in(*session, *thread))
      open->steps.push_back(session->steps);
  }
  return open;
}

void end_label(const at::RecordFunction& event, at::ObserverContext* context) {
  if (event.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION) {
    if (ThreadState* thread = ThreadState::current()) stop_letting_errors_through(*thread);
  }
  if (context == nullptr) return;
  const auto& open = static_cast<const OpenLabel&>(*context);
  open.label->ended = true;
  for (const auto& steps : open.steps) steps->optimizer_ended();
}

}  // namespace

void follow_labels(bool on) {
  GlobalCallback& callback = leaked_singleton([] {
    return GlobalCallback(
        at::RecordFunctionCallback(begin_label, end_label)
            .scopes({at::RecordScope::USER_SCOPE, at::RecordScope::TORCHSCRIPT_FUNCTION}));
  });
  callback.set(on);
}

Labels current_labels(ThreadState& thread) {
  const Label* label = thread.part<ThreadLabels>().innermost();
  return label != nullptr ? label->labels : Labels{};
}

}  // namespace simple_trace::capture
