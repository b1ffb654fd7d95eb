#pragma once

#include <optional>
#include <string_view>

#include "event/dump_store.h"
#include "event/exception_event.h"

// What a worker's op has done shows only in its parent. So the worker puts the op's dump in a file
// that exists only in memory, and tells the parent through the mailbox where that is.
namespace simple_trace::dump {

// `error` is the op's, if it raised. If the dump cannot be offered, the parent still learns of the
// call.
void offer(const DumpHandle& handle, std::string_view error);

// Null if the worker has made no such offer, has withdrawn it, or has exited.
std::shared_ptr<const DumpFiles> offered_for(const CallId& call);
// For the op in a worker whose error this exception passes on, if there is one.
std::optional<DumpRequest> offered_for(const ExceptionEvent& exception);

}  // namespace simple_trace::dump
