// What some lines make is never freed, so memory grows with every step.

#include <spdlog/fmt/fmt.h>

#include "report/value_text.h"
#include "rules/silent/rule.h"

namespace simple_trace::analysis::silent {
namespace {

using Line = model::MemoryUsage::Line;

// Less than this is a list of losses or labels, which would take years to matter.
constexpr int64_t kFewestBytesPerRound = 1024;
// A program that grows so much may be killed before it ends, so it is told at once.
constexpr int64_t kUrgentBytes = int64_t{256} << 20;
constexpr size_t kMostLinesListed = 4;

class Leak final : public Rule {
 public:
  using Rule::Rule;

  void iteration_ended() override {
    if (run().memory.iterations() % kTimesToBelieve == 0) judge(/*at_end=*/false);
  }
  // A buffer that is still filling looks like a leak, so a small one waits for the end.
  void finish() override { judge(/*at_end=*/true); }

 private:
  void judge(bool at_end) {
    if (has_reported_) return;
    const model::MemoryUsage& memory = run().memory;
    const bool infers = memory.sign() == model::Iterations::Sign::InferenceStep;
    std::vector<const Line*> lines = memory.growing(kTimesToBelieve);
    // One tensor that grows is a longer batch or a cache, unless training keeps joining to it.
    std::erase_if(lines, [&](const Line* line) {
      const bool has_more =
          line->storages_after_last_iteration - line->growth.first_storages >= line->growth.rises;
      return !has_more && (infers || !line->latest.op->has(Fact::Joins));
    });
    int64_t per_iteration = 0;
    int64_t grown = 0;
    for (const Line* line : lines) {
      per_iteration += line->bytes_per_iteration();
      grown += line->grown();
    }
    int64_t alive = 0;
    for (const auto& [name, device] : memory.devices()) alive += device.bytes + device.borrowed;
    const bool is_urgent = grown >= kUrgentBytes && grown >= alive / 4;
    // Without gradients, a loop that keeps its results is usually meant to.
    if (is_urgent || (at_end && !infers && per_iteration >= kFewestBytesPerRound))
      report(lines, per_iteration, grown);
  }

  void report(const std::vector<const Line*>& lines, int64_t per_iteration, int64_t grown) {
    has_reported_ = true;
    const Line& largest = *lines.front();
    Finding finding = finding_at(
        "leak", false,
        fmt::format(
            "Memory on {} grows by {} with each step, and has grown by {} in the last {} steps",
            largest.device.text(), bytes_text(per_iteration), bytes_text(grown),
            largest.growth.last_iteration - largest.growth.first_iteration),
        largest.latest);
    finding.add("measured", fmt::format("this line has {} alive, and adds {} with each step",
                                        bytes_text(largest.after_last_iteration),
                                        bytes_text(largest.bytes_per_iteration())));
    for (const Line* line :
         std::span(lines).first(std::min(lines.size(), kMostLinesListed)).subspan(1))
      add_related(finding, "also", line->latest);
    if (lines.size() > kMostLinesListed)
      finding.add("", fmt::format("and {} more lines", lines.size() - kMostLinesListed));
    finding.add("fix",
                "Look for a list or a running total that keeps these tensors, or a result of "
                "theirs with its graph. Keep item() instead, or evaluate under no_grad().");
    run().report(std::move(finding));
  }

  bool has_reported_ = false;
};

}  // namespace

std::unique_ptr<Rule> make_leak(Run& run) {
  return std::make_unique<Leak>(run);
}

}  // namespace simple_trace::analysis::silent
