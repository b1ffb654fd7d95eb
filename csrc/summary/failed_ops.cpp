#include "summary/failed_ops.h"

#include <spdlog/fmt/fmt.h>

#include "report/report.h"

namespace simple_trace {

std::vector<Finding> failed_ops(const model::FailureLog& log, bool synced) {
  constexpr size_t kMostRaised = 3;
  std::vector<Finding> findings;
  const auto add = [&](const model::Failure& failure, std::string_view heading) {
    const Call& call = failure.innermost;
    Finding& finding = findings.emplace_back(
        Finding{.title = call.raised ? "Error" : "Unfinished",
                .message = fmt::format("{}: {}", heading, op_title(call, failure.outermost))});
    if (call.raised) finding.add("error", call.message());
    failure.describe(finding, synced);
    if (failure.went_on)
      finding.add("then", "the program ran more ops, so it may have caught this");
  };
  for (size_t i = 0; i < std::min(log.raised.size(), kMostRaised); ++i)
    add(log.raised[i], i == 0 ? "Raised" : "Raised earlier");
  for (const model::Failure& failure : log.unfinished) add(failure, "Never returned");
  return findings;
}

}  // namespace simple_trace
