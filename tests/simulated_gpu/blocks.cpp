#include "blocks.h"

#include <setjmp.h>  // NOLINT(modernize-deprecated-headers): for _setjmp, which makes no system call
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

// The parts of CUDA C++ that the kernel uses.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __global__
#define __shared__ static
#define __forceinline__ [[gnu::always_inline]] inline
#define __launch_bounds__(...)
#define __CUDA_ARCH__ 0

namespace {

struct {
  uint32_t x;
} threadIdx, blockIdx, gridDim;

using std::fabs;
using std::isnan;

void __syncthreads();

void __threadfence() {}

void __threadfence_system() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

float __uint_as_float(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

uint32_t __float_as_uint(float number) {
  return std::bit_cast<uint32_t>(number);
}

double __longlong_as_double(uint64_t bits) {
  return std::bit_cast<double>(bits);
}

uint32_t atomicAdd(uint32_t* counter, uint32_t amount) {
  return std::exchange(*counter, *counter + amount);
}

void atomicMax(unsigned long long* largest, unsigned long long number) {
  *largest = std::max(*largest, number);
}

uint32_t atomicInc(uint32_t* counter, uint32_t limit) {
  return std::exchange(*counter, *counter >= limit ? 0 : *counter + 1);
}

}  // namespace
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

// The C library's fmin and fmax are not inlined, and calling them would take most of the time.
namespace simple_trace::stats::cuda {
template <class Number>
Number fmin(Number a, Number b) {
  return a < b || std::isnan(b) ? a : b;
}
template <class Number>
Number fmax(Number a, Number b) {
  return a > b || std::isnan(b) ? a : b;
}
inline constexpr auto fminf = fmin<float>;
inline constexpr auto fmaxf = fmax<float>;
}  // namespace simple_trace::stats::cuda

#include "stats/cuda/kernel.cuh"

namespace {

namespace kernel = simple_trace::stats::cuda;

// Not a power of two, or all stacks would compete for the same lines of the cache.
constexpr size_t kStackBytes = (32 << 10) + 576;

struct Fiber {
  jmp_buf resume;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  bool at_barrier = false;
};

std::deque<Fiber>& fibers = *new std::deque<Fiber>;
jmp_buf scheduler;
const kernel::Launch* running_launch = nullptr;

[[gnu::noinline]] void leave_fiber(bool at_barrier) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.at_barrier = at_barrier;
  if (_setjmp(fiber.resume) == 0) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void enter_fiber(uint32_t thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler) == 0) _longjmp(fibers[thread].resume, 1);
}

void __syncthreads() {  // NOLINT(bugprone-reserved-identifier, readability-identifier-naming)
  leave_fiber(/*at_barrier=*/true);
}

[[noreturn]] void run_thread_of_each_block() {
  while (true) {
    leave_fiber(/*at_barrier=*/false);
    kernel::simple_trace_measure(*running_launch);
  }
}

[[gnu::noinline]] void add_fiber() {
  threadIdx.x = fibers.size();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers.emplace_back().stack.data(), .ss_size = kStackBytes};
  makecontext(&context, run_thread_of_each_block, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<uint32_t> shuffled(uint32_t count) {
  static std::minstd_rand random(1);
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return order;
}

// Each thread runs alone until its next barrier. The order of the threads is reversed after each
// barrier, so that a missing barrier in the kernel gives wrong statistics.
void run_block(std::vector<uint32_t>& order) {
  std::memset(&kernel::block, 0xff, sizeof(kernel::block));
  for (size_t waiting = order.size(); waiting > 0; std::ranges::reverse(order)) {
    waiting = 0;
    for (const uint32_t thread : order) {
      enter_fiber(thread);
      waiting += fibers[thread].at_barrier ? 1 : 0;
    }
    if (waiting != 0 && waiting != order.size()) {
      (void)std::fputs("simulated GPU: only some threads of a block reached a barrier\n", stderr);
      std::abort();
    }
  }
}

}  // namespace

void simulated_gpu::run_tracers_kernel(uint32_t blocks, uint32_t threads,
                                       const kernel::Launch& launch) {
  while (fibers.size() < threads) add_fiber();
  running_launch = &launch;
  gridDim.x = blocks;
  std::vector<uint32_t> thread_order(threads);
  std::iota(thread_order.begin(), thread_order.end(), 0);
  for (const uint32_t block : shuffled(blocks)) {
    blockIdx.x = block;
    run_block(thread_order);
  }
}
