#pragma once

#include <memory>
#include <vector>

#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// With `dump=`, has the tensors of each origin kept, in case it goes on to do harm.
class OriginDumps {
 public:
  explicit OriginDumps(DumpStore& dump_store) : dump_store_(dump_store) {}

  void note_origin(const std::shared_ptr<Origin>& origin) { waiting_.push_back({{}, origin}); }
  // Call these after the search has seen the call.
  void began(const Call& call, const TaintTracker& tracker);
  void ended(const Call& call);

 private:
  struct Waiting {
    std::optional<CallId> seen_in;
    std::shared_ptr<Origin> origin;
  };

  void place_new_origins(const Call& call);
  DumpStore::Forecast forecast_for(const Call& call, const TaintTracker& tracker);

  DumpStore& dump_store_;
  Call item_;  // reused
  std::vector<Waiting> waiting_;
};

DumpRequest dump_request_for(const TaintPath& path);

}  // namespace simple_trace::rules::nan
