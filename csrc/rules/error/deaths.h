#pragma once

#include <deque>
#include <filesystem>
#include <vector>

#include "event/consumer.h"
#include "model/last_call.h"
#include "recording/read/process_exit.h"
#include "rules/error/failures.h"

// Works out what ended each process of a job, and which of them brought the others down.
namespace simple_trace::analysis {

// What one recording says about its end.
struct RecordedEnd {
  recording::ProcessExit exit;
  std::filesystem::path path;
  Details details;
  std::deque<Failure> raised;
  std::vector<Failure> unfinished;
  model::LastCall last;
  std::deque<ExceptionEvent> exceptions;
};

// Causes come first.
std::vector<Finding> explain_deaths(const std::vector<RecordedEnd>& ends, size_t most);

}  // namespace simple_trace::analysis
