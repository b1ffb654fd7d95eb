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

// Simulates two GPUs whose work completes asynchronously and in stream order. It enforces the rules
// in CUDA's documentation for when each function may be called. runtime.cpp and driver.cpp
// implement CUDA's API on top of it.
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
  uint64_t urgent = 0;  // a thread is waiting for this many jobs, so they skip their delay
  std::shared_ptr<Capture> capture{};

  Mark end() { return {this, finished + jobs.size()}; }
};

struct Event {
  Mark mark;
  std::shared_ptr<Capture> capture;  // the capture in which the event was last recorded
};

struct Allocation {
  size_t bytes;
  int device;  // -1 for pinned host memory
  bool owned = true;
};

// What a CUDA function does, which decides when it is allowed.
enum class Call : uint8_t {
  Asks,       // needs no context
  Uses,       // needs the current device's context, and creates it if necessary
  Submits,    // like Uses, but forbidden once the device's failure is known
  Blocks,     // like Uses, but forbidden during most captures
  Allocates,  // has the restrictions of both Submits and Blocks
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

  // Runs `body` under the lock if the call is allowed. `body` fails by throwing a cudaError_t.
  cudaError_t enter(const char* name, Call call, const std::function<void()>& body);

  // The remaining methods may be called only from such a `body`.
  [[noreturn]] void forbid(const std::string& why, cudaError_t error);
  void count(Count what);

  Stream& stream(void* handle);
  // Like stream(), but if the stream is capturing, this is a violation that invalidates the
  // capture.
  Stream& running_stream(void* handle);
  Stream* new_stream();
  void submit(Stream& stream, Work work, Mark after = {});
  // Launches one of torch's or Triton's kernels. It does nothing, unless a test has told it to
  // fail.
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
  int64_t* all_counts_ = nullptr;  // shared by all the processes that the command has started
  bool forked_ = false;
  bool exiting_ = false;
  bool running_job_ = false;
  bool broken_ = false;
  bool tracer_knows_of_failure_ = false;
  bool program_knows_of_failure_ = false;
};

int device_attribute(int attribute);

}  // namespace simulated_gpu
