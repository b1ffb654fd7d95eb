#pragma once

#include "event/call.h"

// Gives threads and workers names that are the same in every run. See ThreadId::name.
namespace simple_trace {

// The calling thread. It may call into Python, so hold no lock.
ThreadId named_thread();

}  // namespace simple_trace
