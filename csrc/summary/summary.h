#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "recording/read/reader.h"
#include "summary/idle_time.h"

namespace simple_trace {

// Where a run's time went, and which lines made the host and a device wait for each other.
class RunSummary {
 public:
  enum class By : uint8_t { Op, Module, Kernel, Line, Phase, Step };

  struct Row {
    Symbol name;
    uint64_t calls = 0;
    uint64_t total_ns = 0;  // includes nested ops and, for a module, those inside it
    uint64_t self_ns = 0;
    uint64_t idle_ns = 0;  // before its top-level calls: see IdleTime
    int64_t step = 0;      // of its latest call
  };
  // How often something happened, by source line and description.
  using ByLine = std::map<std::pair<std::string, std::string>, uint64_t>;

  // It counts only the calls of the steps from `first_step` to `last_step`.
  explicit RunSummary(By by, int64_t first_step = 0, int64_t last_step = INT64_MAX)
      : by_(by), first_step_(first_step), last_step_(last_step) {}

  // For ReadOptions.
  static bool wants_values(const Op& op);
  void add(const recording::ReadEvent& event);

  // Most self time first.
  [[nodiscard]] std::vector<Row> rows() const;
  [[nodiscard]] IdleTime::Totals idle_time() const { return idle_time_.totals(); }
  [[nodiscard]] ByLine syncs() const { return by_line(syncs_); }
  [[nodiscard]] ByLine copies() const { return by_line(copies_); }
  [[nodiscard]] ByLine fallbacks() const { return by_line(fallbacks_); }

  uint64_t calls = 0;
  std::optional<std::pair<int64_t, int64_t>> steps;

 private:
  struct OpenCall {
    uint32_t row;
    uint64_t nested_ns;
  };
  struct Thread {
    std::vector<OpenCall> open;
    uint32_t depth = 0;
    bool is_counted = false;    // the current top-level op is
    bool counted_sync = false;  // within the current top-level op
  };
  struct Count {
    uint64_t times = 0;
    std::string description;
  };
  using BySite = std::map<std::tuple<const Site*, uint32_t, uint32_t>, Count>;

  static ByLine by_line(const BySite& counts);
  Symbol row_name(const Call& call);
  void begin(Thread& thread, const Call& call);
  void end(Thread& thread, const Call& call);
  void note_device_traffic(Thread& thread, const Call& call);

  By by_;
  int64_t first_step_;
  int64_t last_step_;
  IdleTime idle_time_;
  std::unordered_map<int64_t, Symbol> names_;  // of sites, phases or steps, by their numbers
  std::vector<Row> rows_;                      // by the id of their name
  std::vector<Thread> threads_;
  BySite syncs_;
  BySite copies_;
  BySite fallbacks_;
};

}  // namespace simple_trace
