#pragma once

#include <deque>
#include <filesystem>
#include <vector>

#include "analysis/errors/failures.h"
#include "analysis/flow/last_call.h"
#include "event/consumer.h"
#include "recording/read/fate.h"

// Works out what ended each process of a job, and which of them brought the others down.
namespace simple_trace::analysis {

// What one recording says about its end.
struct RecordedEnd {
  recording::Fate fate;
  std::filesystem::path path;
  Details details;
  std::deque<Failure> raised;
  std::vector<Failure> unfinished;
  flow::LastCall last;
  std::deque<Ending> endings;
};

// Causes come first.
std::vector<Finding> explain_deaths(const std::vector<RecordedEnd>& ends, size_t most);

}  // namespace simple_trace::analysis
