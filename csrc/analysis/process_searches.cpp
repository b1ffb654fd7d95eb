#include "analysis/process_searches.h"

#include <utility>

namespace simple_trace::analysis {

void ProcessSearches::add(const recording::ReadEvent& event) {
  const Call& call = *event.call;
  if (event.kind == recording::ReadEvent::Kind::CallInto) {
    // The processes of one file never overlap in time.
    if (std::exchange(pid_, call.thread.pid) != call.thread.pid || searches_.empty()) {
      finish();
      if (!searches_.empty() && searches_.back().saw_nothing()) searches_.pop_back();
      searches_.emplace_back();
    }
    searches_.back().call_into(call);
  } else if (event.kind == recording::ReadEvent::Kind::StepOut) {
    searches_.back().step_out(call);
  }
}

void ProcessSearches::finish() {
  if (!searches_.empty()) searches_.back().finish();
}

}  // namespace simple_trace::analysis
