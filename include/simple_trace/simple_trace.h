#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// Shows every operator that a PyTorch program runs. Tracing is process-wide: the newest enable,
// disable or living TraceGuard decides, and its options replace the others'.
namespace simple_trace {

// See docs/options.md. New fields go last, so that designated initialisers keep compiling.
struct Options {
  std::optional<bool> shapes{};  // this, `where` and `timing`, if unset, are on for a recording
  bool norms = false;
  bool hashes = false;
  std::optional<bool> where{};
  std::optional<bool> timing{};
  std::string nan{};     // "1" to report, or "raise"
  std::string output{};  // "stdout" (or empty), "stderr" or a path
  std::vector<std::string> op{};
  std::vector<std::string> skip{};
  std::vector<std::string> module{};
  std::vector<std::string> phase{};
  int depth = 0;  // 0 shows every level
  std::vector<int> rank{};
  std::string steps{};  // "3-5"
  bool this_thread = false;
  std::string signal{};  // "USR2"
  std::string keep{};    // "64MB"
  bool sync = false;
  std::string format{};  // "default" (or empty) or "ipex"
};

// Throws std::invalid_argument for a bad option or an unwritable path, and then changes nothing.
void enable_simple_trace(const Options& options = {});
void disable_simple_trace();
bool using_simple_trace();

// Sets the step number by hand. From then on nothing else does.
void step(int64_t number);

// With nan = "raise", an op throws this once a NaN or Inf has done harm. what() is the report.
class __attribute__((visibility("default"))) NonFiniteError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Traces while it lives. Guards may end in any order and on any thread.
class TraceGuard {
 public:
  TraceGuard() : TraceGuard(Options{}) {}
  explicit TraceGuard(const Options& options);
  ~TraceGuard();
  TraceGuard(const TraceGuard&) = delete;
  TraceGuard& operator=(const TraceGuard&) = delete;

 private:
  uint64_t id_;
};

// Keeps this thread's ops out of the trace while it lives, and the work that torch runs for it.
class NoTraceGuard {
 public:
  NoTraceGuard();
  ~NoTraceGuard();
  NoTraceGuard(const NoTraceGuard&) = delete;
  NoTraceGuard& operator=(const NoTraceGuard&) = delete;
};

}  // namespace simple_trace
