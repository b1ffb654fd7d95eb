#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "event/call.h"
#include "model/iterations.h"

namespace simple_trace::model {

// The bytes that are alive in one process, by device and by the line that made them.
class MemoryUsage {
 public:
  // What one source line has made on one device, in any module.
  struct Line {
    Symbol device;
    Call latest{};  // that made something; it has no values
    int64_t bytes = 0;
    int64_t storages = 0;
    int64_t new_bytes = 0;  // those that this iteration has made
    // A growth is a series of iterations that end higher than ever before, with no fall in between.
    struct Growth {
      int64_t rises = 0;
      int64_t first_iteration = 0;  // the one before the first rise
      int64_t last_iteration = 0;
      int64_t longest_pause = 0;  // in iterations from one rise to the next
      int64_t first_bytes = 0;
      int64_t first_storages = 0;
      int64_t first_old_bytes = 0;
    } growth{};
    int64_t highest = 0;
    int64_t after_last_iteration = 0;
    int64_t storages_after_last_iteration = 0;
    int64_t old_bytes_after_last_iteration = 0;  // those that had lasted a whole iteration

    [[nodiscard]] int64_t grown() const { return after_last_iteration - growth.first_bytes; }
    [[nodiscard]] int64_t bytes_per_iteration() const {
      return grown() / (growth.last_iteration - growth.first_iteration);
    }
  };
  struct Share {
    const Site* site;
    bool was_there;  // before the trace began, so the site is only that of its first use
    int64_t bytes;
  };
  struct Device {
    Symbol name;
    int64_t bytes = 0;
    int64_t borrowed = 0;  // not counted in `bytes`
    int64_t peak = 0;
    int64_t borrowed_at_peak = 0;
    uint64_t peaks = 0;  // how often it has been raised
  };

  // `missed_start` is whether `keep` has dropped the first calls.
  explicit MemoryUsage(bool missed_start = false) : lacks_storages_(missed_start) {}

  // Give it every call as it ends. Returns whether that ended an iteration.
  bool add(const Call& call);

  // False for as long as it has heard of only some of the storages.
  [[nodiscard]] bool is_whole() const { return !lacks_storages_; }
  [[nodiscard]] const std::map<std::string_view, Device>& devices() const { return devices_; }
  // These two are largest first.
  [[nodiscard]] std::vector<Share> shares(Symbol device, bool at_peak) const;
  // The lines that are still growing, and have risen at least so often.
  [[nodiscard]] std::vector<const Line*> growing(int64_t fewest_rises) const;
  // Since the sign that ends them last changed.
  [[nodiscard]] int64_t iterations() const { return iterations_; }
  [[nodiscard]] Iterations::Sign sign() const { return sign_; }

 private:
  struct Account {
    Device* device;
    Line* line;
    const Site* site;
    bool was_there;
    bool is_borrowed;
    int64_t bytes = 0;
    // Saved before the first change after a peak, so that a new peak costs nothing.
    int64_t at_peak = 0;
    uint64_t saved_for_peak = 0;
  };
  struct Storage {
    Account* account;
    int64_t bytes;
    uint64_t made_in;  // see `turn_`
  };

  void apply(const MemoryChange& change, const Call& call);
  Account& account_for(const MemoryChange& change);
  void book(const Storage& storage, int64_t bytes, int storages) const;
  void shift_newest(int direction);
  void end_iteration(Iterations::Sign sign);

  bool frees_are_late_ = false;
  int64_t iterations_without_levels_ = 0;  // since the last that is counted in `iterations_`
  bool lacks_storages_;
  std::map<std::string_view, Device> devices_;
  std::map<std::tuple<uint32_t, uint32_t, int32_t, uint32_t, int32_t>, Line> lines_;
  std::unordered_map<uint64_t, Account> accounts_;
  std::unordered_map<uint64_t, Storage> storages_;
  // Changes can overtake the news of their storage, which comes only when its call ends.
  std::map<uint64_t, MemoryChange> early_;
  std::vector<uint64_t> newest_;  // made since the last top-level call ended
  Iterations turns_;
  Iterations::Sign sign_ = Iterations::Sign::None;
  int64_t iterations_ = 0;
  uint64_t turn_ = 1;  // it counts iterations too, but never starts again
};

}  // namespace simple_trace::model
