#pragma once

// The only native code of torch that the tracer patches. Each patch is one entry of a library's
// procedure linkage table, and leads to a function that calls the original.
namespace simple_trace::capture {

// Call them under process::mutex().
// Spares ops the cost of the RecordFunction observer wherever the key traces them anyway.
void redirect_callback_lookup(bool on);
// Shows what kernels allocate on the CPU. torch forbids replacing its allocator while ops run.
void redirect_cpu_allocation(bool on);

}  // namespace simple_trace::capture
