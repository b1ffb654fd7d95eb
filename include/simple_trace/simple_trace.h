#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// Shows every operator that a PyTorch program runs. Tracing applies to the whole process. The most
// recent enable, disable or living TraceGuard decides whether it is on, and its options replace all
// earlier ones, except that an outer guard's or switch's rules stay on. A guard with `this_thread`
// decides for its own thread alone.
namespace simple_trace {

// See docs/options.md. New fields go last, so that designated initialisers keep compiling.
struct Options {
  // If `shapes`, `where` or `timing` is left unset, it is on for a recording and off for text.
  std::optional<bool> shapes{};
  bool norms = false;
  bool hashes = false;
  std::optional<bool> where{};
  std::optional<bool> timing{};
  std::string nan{};     // "1" to report, "raise", "any" or "raise_any"
  std::string output{};  // "stdout" (or empty), "stderr" or a path
  std::vector<std::string> op{};
  std::vector<std::string> skip{};
  std::vector<std::string> module{};
  std::vector<std::string> phase{};
  int depth = 0;  // 0 shows every level, or in a tree only the first
  std::vector<int> rank{};
  std::string steps{};  // "3-5"
  bool this_thread = false;
  std::string signal{};  // "USR2"
  std::string keep{};    // "64MB"
  bool sync = false;
  std::string format{};               // "default" (or empty), "tree" or "ipex"
  std::string check{};                // "1" to report, or "raise"
  std::vector<std::string> ignore{};  // "train.cpp:12"
  bool rows = false;
  std::string dump{};               // a folder
  std::vector<std::string> at{};    // "154"
  std::vector<std::string> stop{};  // "154" or "nan"
  bool memory = false;

#ifdef __cpp_impl_three_way_comparison  // extensions are often compiled as C++17
  bool operator==(const Options&) const = default;
#endif
};

// Throws std::invalid_argument for a bad option or an unwritable path, and then changes nothing.
void enable_simple_trace(const Options& options = {});
void disable_simple_trace();
// Whether tracing is on for the calling thread.
bool using_simple_trace();

// Sets the step number. This turns off the automatic counting of steps.
void step(int64_t number);

// With check = "raise", an op throws this at a certain finding. what() is the report.
class __attribute__((visibility("default"))) CheckError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The finding is a NaN or Inf. With nan = "raise" that has done harm, and with "raise_any" it has
// only just been made.
class __attribute__((visibility("default"))) NonFiniteError : public CheckError {
 public:
  using CheckError::CheckError;
};

// Traces for as long as it exists. Guards may be destroyed in any order and on any thread.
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

// For as long as it exists, hides this thread's calls and those that torch makes for it on other
// threads.
class NoTraceGuard {
 public:
  NoTraceGuard();
  ~NoTraceGuard();
  NoTraceGuard(const NoTraceGuard&) = delete;
  NoTraceGuard& operator=(const NoTraceGuard&) = delete;
};

// For as long as it exists, this thread's ops belong to the module with this name. The names of
// nested scopes are joined with dots.
class Scope {
 public:
  explicit Scope(std::string_view name);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  friend class OpenScopes;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace simple_trace
