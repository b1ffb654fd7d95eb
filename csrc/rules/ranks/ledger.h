#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "model/last_call.h"
#include "recording/read/process_exit.h"

// What each rank of a job has asked of its process groups.
namespace simple_trace::analysis::ranks {

inline constexpr int64_t kShortestHangNs = 1'000'000'000;

struct Process {
  int rank = process::kNoRank;
  recording::ProcessExit exit{};
  std::filesystem::path path{};
  model::LastCall last{};
  int64_t stopped_ns = 0;       // when an exception ended it, or 0
  int64_t longest_wait_ns = 0;  // after a collective, leaving out the first
  bool was_interrupted = false;
  bool is_whole = true;  // its recording is not damaged, and was not switched off for a while

  [[nodiscard]] int64_t last_alive_ns() const {
    return stopped_ns != 0 ? stopped_ns : exit.alive_ns;
  }
  // For how long it is known to have run no op.
  [[nodiscard]] int64_t silence_ns() const {
    return std::max<int64_t>(0, last_alive_ns() - last.latest_ns());
  }
  // Whether that is far longer than it has had to wait before.
  [[nodiscard]] bool is_stuck() const;
  // Whether it has ended well, or stopped tracing.
  [[nodiscard]] bool is_done() const;
};

// The sends or the receives of one rank with one peer.
struct Messages {
  uint64_t count = 0;
  Call last;
  // A hash of their tags in any order, if all are recorded and their backend matches by tag.
  std::optional<uint64_t> tags = 0;
};

// One rank's part in one process group.
struct Member {
  uint64_t first = 0;  // the ordinals of the collectives that its recording holds
  uint64_t end = 0;
  bool has_them_all = true;        // from the group's very first
  Call last;                       // its op is null if there was none
  std::optional<Call> difference;  // its first collective that differs from an earlier rank's
  std::optional<Call> differs_from;
  // By the peer's rank in the job, which is kAnyPeer for a receive from any source.
  std::map<int, Messages> sends;
  std::map<int, Messages> receives;
};
inline constexpr int kAnyPeer = -1;

class Group {
 public:
  static constexpr size_t kMostKept = 100'000;

  explicit Group(const GroupUse& use);
  // Give it the calls of one rank.
  void add(const Call& call);
  // Compares a group that was given another rank's calls with the ranks so far, and takes it over.
  void absorb(Group other);

  // The call of the first rank that made this collective, if it is still kept.
  [[nodiscard]] std::optional<Call> first_call(uint64_t ordinal) const;
  // How many collectives were no longer kept when a later rank came to them.
  [[nodiscard]] uint64_t not_compared() const { return not_compared_; }

  Symbol name;
  std::vector<int> ranks;  // in the group's own order; empty if unknown
  std::map<int, Member> members;

 private:
  // Calls are kept as a sample of their kind, and what sets each apart from that.
  struct Entry {
    uint64_t signature;
    const Call* sample;
    uint64_t index;
    int64_t step;
  };

  void add_message(const Call& call, Member& member);
  // Null if the collective is older than those that are kept.
  Entry* entry_for(uint64_t ordinal);
  const Call* sample_for(const Call& call, uint64_t signature);

  std::deque<Entry> entries_;
  uint64_t first_kept_ = 0;
  uint64_t not_compared_ = 0;
  uint64_t dropped_ = 0;
  std::map<std::tuple<ThreadId, const Site*, Phase, uint64_t>, Call> samples_;
};

struct Ledger {
  std::map<int, Process> processes;
  // Groups that share no rank may share a name.
  std::map<std::pair<std::string_view, std::string_view>, Group> groups;
};

// "c10d::allreduce_ of f32[4]@cpu"
std::string collective_text(const Call& call);
// "process group 1 (ranks 0-3)"
std::string group_text(const Group& group);

}  // namespace simple_trace::analysis::ranks
