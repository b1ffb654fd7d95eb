#include "rules/error/failed_ops.h"

#include <spdlog/fmt/fmt.h>

namespace simple_trace::analysis {

void FailedOps::recording_ended(const recording::Reader& reader) {
  constexpr size_t kMostRaised = 3;
  const bool synced = reader.details().sync;
  for (size_t i = 0; i < std::min(log_.raised.size(), kMostRaised); ++i)
    add_finding(log_.raised[i], i == 0 ? "Raised" : "Raised earlier", synced);
  for (const Failure& failure : log_.unfinished) add_finding(failure, "Never returned", synced);
  log_.raised.clear();
  log_.unfinished.clear();
}

void FailedOps::add_finding(const Failure& failure, std::string_view heading, bool synced) {
  const Call& call = failure.innermost;
  Finding finding{.rule = call.raised ? "raised" : "unfinished",
                  .title = call.raised ? "Error" : "Unfinished",
                  .message = fmt::format("{}: {}", heading, op_title(call, failure.outermost))};
  if (call.raised) finding.add("error", call.message());
  failure.describe(finding, synced);
  if (failure.went_on) finding.add("then", "the program ran more ops, so it may have caught this");
  keep(std::move(finding));
}

}  // namespace simple_trace::analysis
