#include "model/process.h"

#include <algorithm>
#include <csignal>

namespace simple_trace::model {

bool Process::was_aborted_by_watchdog() const {
  const int32_t tid = exit.thread.tid;
  const auto may_have_aborted = [&](const Failure& unfinished) {
    const Op& op = *unfinished.innermost.op;
    // The threads of its pool work for such a kernel.
    const bool computes = op.has(Fact::Aten) && op.kernel.text() == "CPU" && !op.has(Fact::Syncs);
    return computes || unfinished.innermost.thread.tid == tid;
  };
  return exit.kind == recording::ProcessExit::Kind::Crashed && exit.number == SIGABRT &&
         !exit.is_helper && !is_damaged && last.has_made_collectives() && last.call() != nullptr &&
         tid != exit.thread.pid && tid != last.call()->thread.tid &&
         std::ranges::none_of(failures.unfinished, may_have_aborted);
}

}  // namespace simple_trace::model
