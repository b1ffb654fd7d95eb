#pragma once

#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "base/sweep.h"
#include "event/call.h"

namespace simple_trace {

// Sets TensorInfo::id. Each process numbers its results from 1, and an argument is the latest
// result that had its storage and its layout. Give it every call when it begins and when it ends.
class TensorIds {
 public:
  void begin(const Call& call);
  void end(const Call& call);

 private:
  struct OpenCall {
    int64_t first_id;  // of the results that are made inside it
    size_t arguments_from;
    bool has_own_buffers;
  };
  struct Argument {
    uint64_t storage;
    int64_t oldest;  // no earlier result can be in it
    auto operator<=>(const Argument&) const = default;
  };
  struct Thread {
    int64_t valid_from = 0;  // its earlier results may have been replaced unseen
    std::vector<OpenCall> open;
    std::vector<Argument> arguments;  // sorted for each open call

    // Null unless the innermost open call was given it.
    [[nodiscard]] const Argument* argument_in(uint64_t storage) const;
    // The oldest result that the innermost open call could pass on in it.
    [[nodiscard]] int64_t oldest_in(uint64_t storage) const;
  };
  // The results that had one storage and one layout.
  struct Results {
    uint64_t storage = 0;
    const Thread* thread = nullptr;
    // By TensorInfo::in_graph, which is all that tells x from x.detach().
    std::array<int64_t, 2> top_level{};
    int64_t nested = 0;
  };
  struct Process {
    int64_t next = 1;
    std::map<int32_t, Thread> threads;
    // By storage. Earlier results belong to another storage that had the same address.
    std::unordered_map<uint64_t, int64_t> valid_from;
    std::unordered_map<uint64_t, Results> by_layout;
    Sweeper sweeper;

    [[nodiscard]] int64_t first_valid(const Results& results) const;
    [[nodiscard]] int64_t find(const TensorInfo& argument, const Thread& thread) const;
    void add(const TensorInfo& result, const Thread& thread);
  };

  std::map<std::pair<int32_t, int32_t>, Process> processes_;  // by pid and rank
  std::vector<Argument> arguments_;
};

}  // namespace simple_trace
