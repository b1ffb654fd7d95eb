#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

// Two GPUs whose work completes late and in stream order, and the rules of CUDA's documentation for
// when each call is allowed. runtime.cpp and driver.cpp give it CUDA's names.
namespace simulated_gpu {

inline constexpr int kDevices = 2;
inline constexpr size_t kMemoryBytes = size_t{80} << 30;

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;

struct Stream;

// The moment at which a stream has finished that many jobs.
struct Mark {
  Stream* stream = nullptr;
  uint64_t jobs = 0;

  [[nodiscard]] bool reached() const;
};

struct Capture {
  uint64_t id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
  std::vector<Work> graph{};
};

struct Stream {
  struct Job {
    Clock::time_point due;
    Mark after;
    Work work;
  };

  int device = 0;
  std::deque<Job> jobs{};  // the first stays here while it runs
  uint64_t finished = 0;
  uint64_t urgent = 0;  // someone waits for this many, so they skip their delay
  std::shared_ptr<Capture> capture{};

  Mark end() { return {this, finished + jobs.size()}; }
};

struct Event {
  Mark mark;
  std::shared_ptr<Capture> capture;  // that it was last recorded in
};

struct Allocation {
  size_t bytes;
  int device;  // -1 for pinned host memory
  bool owned = true;
};

// What a call does, which decides when it is allowed.
enum class Call : uint8_t {
  Asks,       // needs no context
  Uses,       // needs the current device's context, and makes it if need be
  Submits,    // also forbidden once the device's failure is known
  Blocks,     // as Uses, and forbidden during most captures
  Allocates,  // both of those
  Releases,   // allowed at exit
};

enum Count : uint8_t {
  kLaunches,
  kViolations,
  kOwnLaunches,
  kAllocations,
  kEvents,
  kCopies,
  kWaits,
  kCounts
};

struct ThreadState {
  int device = 0;
  bool has_context = false;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  cudaError_t last_error = cudaSuccess;
};
ThreadState& this_thread();

class Gpu {
 public:
  static Gpu& get();

  // Runs `body` under the lock if the call is allowed. It fails by throwing a cudaError_t.
  cudaError_t enter(const char* name, Call call, const std::function<void()>& body);

  // All the rest is for such a body.
  [[noreturn]] void forbid(const std::string& why, cudaError_t error);
  void count(Count what);

  Stream& stream(void* handle);
  // Also refuses, and spoils, a stream that is capturing.
  Stream& running_stream(void* handle);
  Stream* new_stream();
  void submit(Stream& stream, Work work, Mark after = {});
  // One of torch's or Triton's kernels, which does nothing unless it has been told to fail.
  void launch(void* handle);
  void wait(Mark mark);
  void wait_for_device();
  void fail_if_broken();

  void* allocate(size_t bytes, int device);
  void release(void* memory);
  // Null for ordinary host memory.
  [[nodiscard]] const Allocation* allocation_at(const void* address) const;
  void reset();

  std::array<int64_t, kCounts> counts{};
  std::array<bool, kDevices> has_context{};
  std::map<const char*, Allocation> allocations;
  std::set<Stream*> streams;
  std::set<std::shared_ptr<Capture>> captures;

  // For tests to set.
  std::chrono::microseconds delay{1000};
  int64_t kernels_until_failure = 0;
  bool out_of_memory = false;

 private:
  Gpu();
  void check(Call call);
  void work();
  Stream* next_to_run(Clock::time_point& wake);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::array<Stream, kDevices> default_streams_;
  const char* calling_ = "";
  int64_t* all_counts_ = nullptr;  // of every process that the command has started
  bool forked_ = false;
  bool exiting_ = false;
  bool running_job_ = false;
  bool broken_ = false;
  bool tracer_knows_of_failure_ = false;
  bool program_knows_of_failure_ = false;
};

int device_attribute(int attribute);

}  // namespace simulated_gpu
