#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "base/coverage.h"
#include "event/call.h"

// What each rank of a job has asked of its process groups.
namespace simple_trace::model {

// One rank's latest collectives in a group, or its latest sends or receives with one peer. A device
// only queues them, so the rank may be many calls past the one that is stuck.
class LatestCalls {
 public:
  void add(const Call& call, bool keeps_arguments = false);
  // How many there have been.
  [[nodiscard]] uint64_t end() const { return end_; }
  // Its op is null if there was none.
  [[nodiscard]] const Call& last() const { return last_; }
  // Only the last has its arguments, and those that were to keep them.
  [[nodiscard]] std::optional<Call> at(uint64_t ordinal) const;

 private:
  static constexpr size_t kMostKept = 256;
  struct Head {
    const Op* op;
    ThreadId thread;
    uint64_t index;
    int64_t time_ns;
    Where where;
    uint64_t ordinal;
    Values arguments;
  };

  uint64_t end_ = 0;
  Call last_;
  std::deque<Head> heads_;
};

// The sends or the receives of one rank with one peer.
struct Messages {
  LatestCalls calls;
  // A hash of their tags in any order, if all are recorded and their backend matches by tag.
  std::optional<uint64_t> tags = 0;
};

// One rank's part in one process group.
struct Member {
  uint64_t first = 0;  // the ordinal of the first collective that its recording holds
  LatestCalls collectives;
  bool has_them_all = true;        // from the group's very first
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
  void merge(Group other);

  // The call of the first rank that made this collective, if it is still kept.
  [[nodiscard]] std::optional<Call> first_call(uint64_t ordinal) const;
  // That rank's own call, as far as it is still known. The rank must have made it.
  [[nodiscard]] Call call_of(int rank, uint64_t ordinal) const;
  // The first all-to-all in which some rank expects another size than its peer sends.
  [[nodiscard]] std::optional<uint64_t> first_unbalanced() const;
  // How many collectives were no longer kept when a later rank came to them.
  [[nodiscard]] uint64_t not_compared() const { return not_compared_; }

  // How many collectives of that rank are known.
  [[nodiscard]] uint64_t end_of(int rank) const {
    const auto found = members.find(rank);
    return found != members.end() ? found->second.collectives.end() : 0;
  }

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
    // For an all-to-all: the hashes of what its ranks send, less those of what they expect.
    uint64_t balance = 0;
    size_t ranks_in_balance = 0;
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

class Groups {
 public:
  // Give it one rank's calls that have a group.
  void add(const Call& call, Coverage& coverage);
  // Compares another rank's with the ranks so far, and takes them over.
  void merge(Groups other, Coverage& coverage);

  // By name and ranks, since groups that share no rank may share a name.
  std::map<std::pair<std::string_view, std::string_view>, Group> all;

 private:
  bool has_room_for_one(Coverage& coverage) const;
};

// Whether its tensors are on an accelerator, where calls complete in the order of a stream.
bool is_on_device(const Call& call);
// "c10d::allreduce_ of f32[4]@cpu"
std::string collective_text(const Call& call);
// ", sending [4,4] elements and expecting [4,6]" for an all-to-all whose sizes are known, or else
// empty.
std::string exchange_text(const Call& call, size_t ranks);
// "process group 1 (ranks 0-3)"
std::string group_text(const Group& group);

}  // namespace simple_trace::model
