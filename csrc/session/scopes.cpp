#include "session/scopes.h"

#include <simple_trace/simple_trace.h>

#include <atomic>

#include "base/sweep.h"

namespace simple_trace {

struct Scope::State {
  std::string path;
  Symbol interned{};  // at its first op, so that an untraced program takes no lock
  std::atomic<bool> ended{false};
};

class OpenScopes final : public ThreadState::Part, public OpenStack<Scope::State> {
 public:
  static constexpr auto kSlot = ThreadState::kScopes;
};

Scope::Scope(std::string_view name) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return;
  auto& open = thread->part<OpenScopes>();
  state_ = std::make_shared<State>();
  if (const State* outer = open.innermost()) state_->path = outer->path;
  if (!state_->path.empty() && !name.empty()) state_->path += '.';
  state_->path += name;
  open.push(state_);
}

Scope::~Scope() {
  if (state_) state_->ended = true;
}

Symbol current_scope(ThreadState& thread) {
  auto* scope = thread.part<OpenScopes>().innermost();
  if (scope == nullptr || scope->path.empty()) return {};
  if (scope->interned.empty())
    scope->interned = Symbol::from_program(Symbol::Kind::ModulePath, scope->path);
  return scope->interned;
}

}  // namespace simple_trace
