#include "check/rule.h"
#include "event/rank_list.h"
#include "model/mismatch.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kCollectivePage = R"page(## collective

The ranks of a job disagree on a collective.

In each process group, the ranks must make the same collectives in the same order, with the same
root, dtypes and numbers of elements, and in an `all_to_all` each must expect what the others send.
If they do not, the job hangs, fails or mixes unrelated data. The rule names the first collective
that differs. That is certain if one of those ranks failed or is stuck, or if one source line made
both calls, and otherwise a hint. It needs a recording of every rank. The details are in
docs/findings.md.

### Faulty

```python
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(4)
dist.all_reduce(total)
if dist.get_rank() == 0:
    dist.barrier()
    print(total)
dist.destroy_process_group()
```

### Corrected

```diff
-if dist.get_rank() == 0:
-    dist.barrier()
+dist.barrier()
+if dist.get_rank() == 0:
```

### When it may be wrong

Ranks that were traced for different spans of time can seem to disagree. The rule does not compare
the reduction, such as a sum or a maximum, nor the sizes in `gather` and `scatter`.
)page";

constexpr size_t kMostMismatches = 10;
constexpr size_t kMostSides = 4;

Finding mismatch_finding(const model::Mismatch& mismatch, const model::Job& job) {
  Finding finding{.title = "Collective",
                  .message = fmt::format("The ranks disagree on {}collective {} of {}",
                                         mismatch.is_of_sizes ? "the sizes in " : "",
                                         mismatch.ordinal, group_text(*mismatch.group)),
                  .certain = mismatch.certain};
  if (!mismatch.certain)
    finding.add("cause", "no rank failed, so they may only have been traced for different spans");
  const auto sides = std::span(mismatch.sides).first(std::min(mismatch.sides.size(), kMostSides));
  for (const auto& [ranks, call] : sides) {
    const Call* shown = call ? &*call : job.ranks.at(ranks.front()).last.call();
    const std::string text =
        fmt::format("{} {}", ranks_text(ranks),
                    call ? "called " + mismatch.text_of(*call) : "exited without calling it");
    finding.message += (&ranks == &sides.front().ranks ? ": " : ", but ") + text;
    finding.add_heading(call || shown == nullptr ? text : text + ", after " + op_title(*shown));
    if (shown == nullptr) continue;
    finding.calls.push_back({*shown, true, job.ranks.at(shown->thread.rank).path});
    add_location_without_rank(finding, *shown);
    for (const Value& argument : shown->arguments) {
      if (argument.kind == Value::Kind::Tensor) finding.add_parameter(argument.tensor.parameter);
    }
  }
  return finding;
}

class Collective final : public Rule {
 public:
  using Rule::Rule;

  void check_job(const model::Job& job, Report& /*report*/) override {
    const auto skip = [this](std::string_view reason) {
      run().coverage.skip(context().name, reason);
    };
    for (const model::Process& process : job.processes) {
      if (!process.details.exceptions && !process.exit.is_helper &&
          process.rank != process::kNoRank)
        skip(
            "an older release made the recording, which names no process groups: try simple-trace "
            "diff");
    }
    for (const auto& [key, group] : job.groups.all) {
      if (group.not_compared() > 0)
        skip(fmt::format("only the last {} collectives of {} are compared", model::Group::kMostKept,
                         group_text(group)));
    }
    if (!job.groups.all.empty() && job.ranks.size() == 1 && !job.ranks.contains(process::kNoRank))
      skip("only one rank's recording was read: pass the job's folder");
    const std::vector<model::Mismatch> all = find_mismatches(job);
    if (all.size() > kMostMismatches) context().findings.note_left_out(context().name);
    for (const model::Mismatch& one : std::span(all).first(std::min(all.size(), kMostMismatches)))
      report_always(mismatch_finding(one, job));
  }
};

}  // namespace

extern constexpr RuleInfo kCollective{
    .name = "collective", .page = kCollectivePage, .make = make<Collective>};

}  // namespace simple_trace::rules
