#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "event/call.h"

// How analyses ask the dispatch layer to keep a call's tensors for `dump=`.
namespace simple_trace {

// A foreach op or a fused optimizer does the work of a loop. This is one turn of that loop.
struct Item {
  int64_t index;
  int64_t count;
};

// What has been kept of one call, as the files of its dump.
struct Exhibit {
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

// Leads to an exhibit for as long as the budget has room for it.
struct Clue {
  const Op* op = nullptr;  // null for none
  CallId call{};
  std::weak_ptr<const Exhibit> exhibit{};
};

// What a finding wants in its dump.
struct DumpRequest {
  Clue clue{};
  std::shared_ptr<const Exhibit> offered{};  // by a worker; it stands in for the clue's
  std::string why_no_replay{};
  std::string doubt{};  // about whether this is the call that did the harm
  // The fault that a replay looks for: an error with one of these messages, or else "nan" or "inf".
  std::vector<std::string> errors{};
  std::string non_finite{};
  bool is_last = false;  // the process is ending, so the limit on dumps does not count
};

// One session's store of tensors in one process. Only tidy() may call into Python.
class Evidence {
 public:
  struct Claim {
    enum class Kind : uint8_t { Deliberate, Origin, Failure };

    Kind kind = Kind::Origin;
    std::optional<Item> item{};  // the only one that matters
  };

  // What the figures of its inputs say about an op that is about to write in place.
  enum class Outlook : uint8_t { Unknown, StaysFinite, MayNotStayFinite };

  virtual ~Evidence() = default;

  // Calls `foresee` if the call is beginning on this thread, and would overwrite so much that it is
  // worth asking whether a copy is needed.
  virtual void take_outlook(const Call& call, const std::function<Outlook()>& foresee) = 0;
  // The call must be stepping out on this thread, or else be held.
  virtual Clue keep(const Call& call, const Claim& claim) = 0;
  // For a call that is stepping out on this thread, but cannot be judged until a device has
  // delivered figures. release() must follow.
  virtual void hold(const Call& call) = 0;
  virtual void release(const Call& call) = 0;
  // For a call that is beginning on this thread. It copies nothing, so it is valid only until the
  // op runs.
  virtual Exhibit borrow(const Call& call) = 0;
  // Frees the tensors of released calls. Hold no lock.
  virtual void tidy() = 0;
};

}  // namespace simple_trace
