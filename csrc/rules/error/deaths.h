#pragma once

#include <vector>

#include "event/finding.h"
#include "model/process.h"

// Works out what ended each process of a job, and which of them brought the others down.
namespace simple_trace::rules::error {

// Causes come first.
std::vector<Finding> explain_deaths(const std::vector<model::Process>& processes, size_t most);

}  // namespace simple_trace::rules::error
