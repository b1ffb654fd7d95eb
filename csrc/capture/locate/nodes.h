#pragma once

#include <torch/csrc/autograd/function.h>

#include "capture/describe/running_call.h"
#include "event/exception_event.h"

// Follows autograd's nodes from the calls that make them to the backward pass that runs them, so
// that a node's ops, and its failure, can be traced to the forward pass.
namespace simple_trace::capture {

// A custom autograd function takes its sequence number before its first op runs, so that op claims
// up to this many earlier numbers. Those from further back were taken while nothing was traced.
inline constexpr uint64_t kMaxNodesBetweenOps = 4;

// `sequence` is autograd's number for a node that this thread has made.
void note_maker_of_node(uint64_t sequence, const Call& call);
std::pair<const Site*, Symbol> forward_site_and_label_of(const torch::autograd::Node& node);

// Call it when a call has returned, since it may have overwritten what a node has saved.
void note_writes(const RunningCall& running);

// The engine's own RecordFunction event for each node, which covers the node's hooks too.
inline constexpr std::string_view kNodeEvent = "autograd::engine::evaluate_function";
void node_begins();
// Returns the leaf that the node has given a gradient, if it is such a node.
const at::Tensor* node_ends(ThreadState& thread, bool failed);

// See DispatchHooks::add_failed_node.
void add_failed_node(ExceptionEvent& exception);

}  // namespace simple_trace::capture
