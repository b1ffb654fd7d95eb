#include "capture/intercept/redirected_calls.h"

#include <c10/core/impl/alloc_cpu.h>

#include "base/imported_function.h"
#include "base/leaked_singleton.h"
#include "capture/collectors/memory/scratch_memory.h"
#include "capture/intercept/key.h"

namespace simple_trace::capture {
namespace {

template <auto* Original>
void redirect(const char* mangled_name, decltype(Original) replacement, bool on) {
  std::optional<ImportedFunction>& entry =
      leaked_singleton([] { return std::optional<ImportedFunction>(); });
  if (on && !entry) entry.emplace(reinterpret_cast<const void*>(Original), mangled_name);
  if (entry) entry->redirect_to(reinterpret_cast<const void*>(on ? replacement : Original));
}

}  // namespace

void redirect_callback_lookup(bool on) {
  redirect<at::getStepCallbacksUnlessEmpty>("_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE",
                                            callbacks_that_matter, on);
}

void redirect_cpu_allocation(bool on) {
  redirect<c10::alloc_cpu>("_ZN3c109alloc_cpuEm", counting_alloc_cpu, on);
  redirect<c10::free_cpu>("_ZN3c108free_cpuEPv", counting_free_cpu, on);
}

}  // namespace simple_trace::capture
