#pragma once

#include <map>
#include <vector>

#include "model/job.h"

namespace simple_trace::model {

// A collective, a send or a receive that some other ranks have not matched.
struct Wait {
  const Group* group;
  Call call;
  std::vector<int> for_ranks;
};
using Waits = std::map<int, Wait>;  // by the rank that waits

// For each rank with unmatched calls, the one that holds it up.
Waits find_waits(const Job& job);

}  // namespace simple_trace::model
