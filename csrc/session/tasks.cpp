#include "session/tasks.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "session/hooks.h"
#include "session/switches.h"

namespace simple_trace {
namespace {

struct TaskScopes final : ThreadState::Part {
  static constexpr auto kSlot = ThreadState::kTasks;

  struct Entry {
    uint64_t number;
    uint64_t guard;
    bool applies;
  };

  std::vector<Entry> open;
  std::optional<uint64_t> context_version;  // when `applies` was last worked out
};

void set_applies(ThreadState& thread, TaskScopes::Entry& scope, bool applies) {
  if (std::exchange(scope.applies, applies) == applies) return;
  if (scope.guard != 0) return set_guard_is_for_other_task(scope.guard, !applies);
  applies ? thread.mute(/*by_user=*/true) : thread.unmute(/*by_user=*/true);
}

}  // namespace

uint64_t open_task_scope(uint64_t guard) {
  static std::atomic<uint64_t> scopes_made{0};
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return 0;
  auto& scopes = thread->part<TaskScopes>();
  TaskScopes::Entry& scope =
      scopes.open.emplace_back(TaskScopes::Entry{++scopes_made, guard, guard != 0});
  set_applies(*thread, scope, true);
  scopes.context_version.reset();
  thread->has_task_scopes = true;
  return scope.number;
}

void close_task_scope(uint64_t scope) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return;
  auto& open = thread->part<TaskScopes>().open;
  const auto found = std::ranges::find(open, scope, &TaskScopes::Entry::number);
  if (found == open.end()) return;
  set_applies(*thread, *found, found->guard != 0);
  open.erase(found);
  thread->has_task_scopes = !open.empty();
  // If a change of task was noticed inside a backward pass, torch has put the old tag back since.
  if (const DispatchHooks* hooks = dispatch_hooks) hooks->mute_launched_work(thread->is_muted());
}

void follow_open_scopes(ThreadState& thread) {
  auto& scopes = thread.part<TaskScopes>();
  const PythonHooks& hooks = *python_hooks;
  const uint64_t version = hooks.context_version();
  if (std::exchange(scopes.context_version, version) == version) return;
  const std::vector<uint64_t> own = hooks.task_scopes();
  for (TaskScopes::Entry& scope : scopes.open)
    set_applies(thread, scope, std::ranges::count(own, scope.number) > 0);
}

}  // namespace simple_trace
