#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "event/call.h"

// How rules ask the capture layer to keep a call's tensors for `dump=`.
namespace simple_trace {

// A foreach op or a fused optimizer does the work of a loop. This is one iteration.
struct Item {
  int64_t index;
  int64_t count;
};

// What has been kept of one call, as the files of its dump.
struct DumpFiles {
  using Sink = std::function<void(std::string_view bytes)>;
  struct File {
    std::string name;
    uint64_t size;                           // roughly
    std::function<void(const Sink&)> write;  // it throws if a device cannot be read
  };

  std::vector<File> files;
  std::vector<std::string> remarks;  // whole clauses, such as what could not be kept and why
  bool lacks_arguments = false;
  bool second_run_helps = false;  // `at=` would save something that this lacks

  [[nodiscard]] uint64_t size() const {
    uint64_t bytes = 0;
    for (const File& file : files) bytes += file.size;
    return bytes;
  }
};

// Refers to a call's saved tensors, which expire when the memory budget needs their room.
struct DumpHandle {
  const Op* op = nullptr;  // null for none
  CallId call{};
  std::weak_ptr<const DumpFiles> dump_files{};
};

// What a finding wants in its dump.
struct DumpRequest {
  DumpHandle handle{};
  std::shared_ptr<const DumpFiles> files{};  // from a worker or for `at=`, in place of the handle's
  std::string why_no_replay{};
  std::string doubt{};  // says why this may not be the call that caused the fault
  // The fault that a replay looks for: an error with one of these messages, or else "nan" or "inf".
  std::vector<std::string> errors{};
  std::string non_finite{};
  bool is_last = false;  // the process is ending, so the limit on dumps does not count
};

// One session's store of tensors in one process. Only tidy() may call into Python.
class DumpStore {
 public:
  struct Reason {
    enum class Kind : uint8_t { Deliberate, Origin, Failure };

    Kind kind = Kind::Origin;
    std::optional<Item> item{};  // the only one that matters
  };

  // What the statistics of its inputs say about an op that is about to write in place.
  enum class Forecast : uint8_t { Unknown, StaysFinite, MayNotStayFinite };

  virtual ~DumpStore() = default;

  // Calls `foresee` if the call is beginning on this thread, and would overwrite so much that it is
  // worth asking whether a copy is needed.
  virtual void take_forecast(const Call& call, const std::function<Forecast()>& foresee) = 0;
  // The call must be stepping out on this thread, or else be held.
  virtual DumpHandle keep(const Call& call, const Reason& reason) = 0;
  // For a call that is stepping out on this thread, but cannot be judged until a device has
  // delivered statistics. release() must follow.
  virtual void hold(const Call& call) = 0;
  virtual void release(const Call& call) = 0;
  // For a call that is beginning on this thread. It copies nothing, so it is valid only until the
  // op runs.
  virtual DumpFiles borrow(const Call& call) = 0;
  // Frees the tensors of released calls. Hold no lock.
  virtual void tidy() = 0;
};

}  // namespace simple_trace
