#pragma once

#include <algorithm>
#include <set>

#include "analysis/analysis.h"
#include "model/nesting.h"
#include "model/operands.h"

namespace simple_trace::analysis {

// Finds the lines whose results would overflow if the model ran in float16.
class Fp16Range final : public Analysis {
 public:
  void call_into(const Call& call) override { nesting_.begin(call); }

  void step_out(const Call& call) override {
    if (nesting_.end(call) != model::Owner::Program || call.op->is(Op::kView | Op::kDelegates))
      return;
    if (std::ranges::none_of(call.results, is_large) || !reported_.insert(call.where.site).second)
      return;
    Finding finding{.rule = "fp16_range",
                    .title = "Range",
                    .message = op_title(call) + " gave a value that float16 cannot hold",
                    .calls = {{call}}};
    add_location(finding, call);
    found(std::move(finding));
  }

 private:
  static bool is_large(const Value& value) {
    const auto& summary = value.tensor.stats.summary;
    return value.kind == Value::Kind::Tensor && model::is_floating_point(value.tensor) && summary &&
           std::max(-summary->min, summary->max) > 65504;
  }

  model::Nesting nesting_;
  std::set<const Site*> reported_;
};

inline constexpr Kind kFp16Range{.name = "fp16_range",
                                 .title = "check of float16's range",
                                 .help = "Name the lines whose results do not fit in float16",
                                 .needs = {.details = {.stats = {.summary = true}, .where = true}},
                                 .make = make<Fp16Range>};

}  // namespace simple_trace::analysis
