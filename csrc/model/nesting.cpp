#include "model/nesting.h"

namespace simple_trace::model {

Owner Nesting::begin(const Call& call) {
  Thread& thread = threads_[call.thread];
  if (thread.is_in_kernel(call)) return Owner::Kernel;
  thread.kernel_depth = call.op->is(Op::kTorchKernel) ? call.depth + 1 : 0;
  if (call.depth == 0) {
    thread.outermost.op = call.op;
    thread.outermost.index = call.index;
  }
  // A backend's threads can start work before the first collective has returned.
  program_runs_collectives_ |= call.op->is(Op::kCollective) && call.where.site->is_programs();
  return program_or_backend(call);
}

Owner Nesting::end(const Call& call) {
  Thread& thread = threads_[call.thread];
  if (thread.is_in_kernel(call)) return Owner::Kernel;
  thread.kernel_depth = 0;
  if (call.depth == 0) thread.outermost.op = nullptr;
  return program_or_backend(call);
}

const Call* Nesting::outermost(const Call& call) {
  const Call& outermost = threads_[call.thread].outermost;
  return call.depth > 0 && outermost.op != nullptr ? &outermost : nullptr;
}

// In a program that uses collectives, only a backend runs forward ops from no line of the program.
Owner Nesting::program_or_backend(const Call& call) const {
  const bool has_no_line = call.where.phase == Phase::Forward && !call.where.site->is_programs();
  return program_runs_collectives_ && has_no_line ? Owner::Backend : Owner::Program;
}

}  // namespace simple_trace::model
