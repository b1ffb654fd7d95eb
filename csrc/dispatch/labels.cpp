#include "dispatch/labels.h"

#include <atomic>
#include <memory>
#include <vector>

#include "dispatch/global_callback.h"
#include "trace/host.h"
#include "trace/per_thread.h"
#include "trace/switchboard.h"

namespace simple_trace::dispatch {
namespace {

// Symbols are never freed, and a program may put a counter in its labels.
constexpr size_t kMaxDistinctLabels = 50'000;

struct Label {
  Labels labels;
  std::atomic<bool> ended{false};  // perhaps on another thread, or before a label inside it
};

struct ThreadLabels {
  std::vector<std::shared_ptr<Label>> open;
  SymbolCache symbols;

  Labels current() {
    while (!open.empty() && open.back()->ended) open.pop_back();
    return open.empty() ? Labels{} : open.back()->labels;
  }

  Symbol symbol(std::string_view text) {
    const bool fits = symbols.size() < kMaxDistinctLabels || symbols.contains(text);
    return symbols.of(fits ? text : "(too many labels)");
  }
};

struct OpenLabel final : at::ObserverContext {
  std::shared_ptr<Label> label = std::make_shared<Label>();
  std::shared_ptr<Steps> steps;  // if its end is the end of an optimizer's step
  Watched optimizer;
};

std::unique_ptr<at::ObserverContext> begin_label(const at::RecordFunction& event) {
  auto* thread = per_thread<ThreadLabels>();
  const auto session = active_session();
  if (thread == nullptr || !session || !session->needs_where) return {};
  const std::string_view name = event.name();
  const bool already_stepping = thread->current().in_optimizer_step;
  const bool steps = name.starts_with("Optimizer.step#");
  auto open = std::make_unique<OpenLabel>();
  open->label->labels = {thread->symbol(name), already_stepping || steps};
  thread->open.push_back(open->label);

  if (name.starts_with("Optimizer.")) session->steps->note_training();
  if (const Host* hooks = host; steps && !already_stepping && hooks != nullptr) {
    open->steps = session->steps;
    open->optimizer = hooks->stepping_optimizer();
  }
  return open;
}

void end_label(const at::RecordFunction& /*event*/, at::ObserverContext* context) {
  if (context == nullptr) return;
  const auto& open = static_cast<const OpenLabel&>(*context);
  open.label->ended = true;
  if (open.steps) open.steps->optimizer_stepped(open.optimizer);
}

}  // namespace

void follow_labels(bool on) {
  static GlobalCallback callback(
      at::RecordFunctionCallback(begin_label, end_label).scopes({at::RecordScope::USER_SCOPE}));
  callback.set(on);
}

Labels current_labels() {
  auto* thread = per_thread<ThreadLabels>();
  return thread != nullptr ? thread->current() : Labels{};
}

}  // namespace simple_trace::dispatch
