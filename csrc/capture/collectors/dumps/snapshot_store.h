#pragma once

#include <memory>
#include <span>

#include "capture/describe/describer.h"
#include "event/dump_store.h"

// Keeps the tensors that `dump=` may turn out to need.
namespace simple_trace::capture {

std::unique_ptr<DumpStore> make_dump_store();

// For a call whose sink has a DumpStore, before the consumers see it. `module_call` numbers the
// outermost module call that the thread is in, and is 0 outside any. Hold no lock.
void begin_snapshot(RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
                    std::span<const DescribedTensor> tensors, uint64_t module_call);
// These must follow if `running.has_snapshot`: the first once the consumers have seen the call
// begin.
void snapshot_before_op(RunningCall& running);
void end_snapshot(RunningCall& running);

}  // namespace simple_trace::capture
