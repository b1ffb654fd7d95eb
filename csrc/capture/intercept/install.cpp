// Plugs this layer into the core when the library is loaded.

#include <cstdlib>
#include <stdexcept>

#include "capture/collectors/dumps/snapshot_store.h"
#include "capture/collectors/stats/accelerator.h"
#include "capture/describe/operators.h"
#include "capture/describe/parameters.h"
#include "capture/intercept/calls.h"
#include "capture/intercept/key.h"
#include "capture/intercept/python_bridge.h"
#include "capture/intercept/redirected_calls.h"
#include "capture/intercept/thread_tags.h"
#include "capture/locate/labels.h"
#include "capture/locate/nodes.h"
#include "session/hooks.h"
#include "session/switches.h"

namespace simple_trace::capture {
namespace {

bool owns_key = false;

void set_active(bool follows_steps, bool intercepts, bool counts_scratch) {
  if (!owns_key) {
    if (!follows_steps) return;
    throw std::runtime_error(c10::str("another library holds the dispatch key ", kKey,
                                      "; run without it, or without a second copy of this tracer"));
  }
  set_observer(intercepts);
  redirect_callback_lookup(intercepts);
  redirect_cpu_allocation(counts_scratch);
  follow_labels(follows_steps);
  const ThreadState* thread = ThreadState::current();
  include_key(intercepts && thread != nullptr && !thread->key_is_suppressed);
}

bool suppress_key(bool suppressed) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return false;
  if (owns_key) include_key(!suppressed && traced_thread() != nullptr);
  if (suppressed) thread->compiled_call_wants_grad = c10::GradMode::is_enabled();
  return std::exchange(thread->key_is_suppressed, suppressed);
}

constexpr DispatchHooks kDispatchHooks{set_active,
                                       tag_thread,
                                       thread_tags,
                                       mute_launched_work,
                                       suppress_key,
                                       [] { return c10::toString(kKey); },
                                       enter_outside,
                                       leave_outside,
                                       leave_outside_raising,
                                       observe,
                                       name_parameter,
                                       note_buffer,
                                       describe_parameter,
                                       add_failed_node,
                                       make_dump_store,
                                       count_captures};

[[maybe_unused]] const bool installed = [] {
  if (dispatch_hooks != nullptr) return false;  // a second copy on the same core has nothing to add
  owns_key = register_fallback();
  watch_operator_registry();
  dispatch_hooks = &kDispatchHooks;
  if (const ThreadState* thread = ThreadState::current()) mute_launched_work(thread->is_muted());
  // The Python package does the rest itself, once it has prepared torch's Python side.
  if (python_hooks != nullptr) return true;
  (void)std::atexit(finish_tracing);
  obey_environment();
  return true;
}();

}  // namespace
}  // namespace simple_trace::capture
