#include "session/scopes.h"

#include <simple_trace/simple_trace.h>

#include <atomic>
#include <vector>

#include "base/sweep.h"

namespace simple_trace {

struct Scope::State {
  std::string path;
  Symbol interned{};  // at its first op, so that an untraced program takes no lock
  std::atomic<bool> ended{false};
};

// A coroutine may end its scopes in any order and on any thread.
class OpenScopes final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kScopes;

  std::shared_ptr<Scope::State> open(std::string_view name) {
    auto scope = std::make_shared<Scope::State>();
    if (const Scope::State* outer = innermost()) scope->path = outer->path;
    if (!scope->path.empty() && !name.empty()) scope->path += '.';
    scope->path += name;
    sweeper_.make_room(open_, [](const auto& other) { return other->ended.load(); });
    return open_.emplace_back(std::move(scope));
  }

  Symbol path() {
    Scope::State* scope = innermost();
    if (scope == nullptr || scope->path.empty()) return {};
    if (scope->interned.empty())
      scope->interned = Symbol::from_program(Symbol::Kind::ModulePath, scope->path);
    return scope->interned;
  }

 private:
  Scope::State* innermost() {
    while (!open_.empty() && open_.back()->ended) open_.pop_back();
    return open_.empty() ? nullptr : open_.back().get();
  }

  std::vector<std::shared_ptr<Scope::State>> open_;
  Sweeper sweeper_;
};

Scope::Scope(std::string_view name) {
  if (ThreadState* thread = ThreadState::current()) state_ = thread->part<OpenScopes>().open(name);
}

Scope::~Scope() {
  if (state_) state_->ended = true;
}

Symbol current_scope(ThreadState& thread) {
  return thread.part<OpenScopes>().path();
}

}  // namespace simple_trace
