#pragma once

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/coverage.h"
#include "event/call.h"

namespace simple_trace::model {

// How much of a run a verdict covers, and which kinds of work in it no rule can see into.
class Extent {
 public:
  void add(const Call& call) {
    ++calls_;
    if (call.where.has_step()) {
      first_step_ = std::min(first_step_, call.where.step);
      last_step_ = std::max(last_step_, call.where.step);
    }
    has_compiled_code_ |= call.op->is(Op::kCompiled);
    has_replays_ |= call.op->is(Op::kReplay);
    has_other_layouts_ |= std::ranges::any_of(call.results, has_other_layout);
  }

  void add(const Extent& other) {
    calls_ += other.calls_;
    first_step_ = std::min(first_step_, other.first_step_);
    last_step_ = std::max(last_step_, other.last_step_);
    has_compiled_code_ |= other.has_compiled_code_;
    has_replays_ |= other.has_replays_;
    has_other_layouts_ |= other.has_other_layouts_;
  }

  // "Checked 1200 calls in steps 0 to 14."
  [[nodiscard]] std::string text(size_t recordings) const {
    std::string text = fmt::format("Checked {} call{}", calls_, calls_ == 1 ? "" : "s");
    if (first_step_ == last_step_) text += fmt::format(" in step {}", first_step_);
    if (first_step_ < last_step_)
      text += fmt::format(" in steps {} to {}", first_step_, last_step_);
    if (recordings > 1) text += fmt::format(", from {} recordings", recordings);
    return text + '.';
  }

  void add_blind_spots_to(Coverage& coverage) const {
    if (has_compiled_code_)
      coverage.skip("the ops that torch.compile has fused are not seen one by one");
    if (has_replays_) coverage.skip("nothing inside a replayed CUDA graph is seen");
    if (has_other_layouts_)
      coverage.skip(
          "values are not followed through sparse, quantized or mkldnn tensors, except for NaN and "
          "Inf through sparse ones");
  }

 private:
  // A subclass or a wrapper does not count, because the ops inside it are on dense tensors.
  static bool has_other_layout(const Value& value) {
    if (value.kind != Value::Kind::Tensor || value.tensor.form.empty()) return false;
    const std::string_view form = value.tensor.form.text();
    return form.starts_with("sparse") || form == "quantized" || form == "mkldnn";
  }

  uint64_t calls_ = 0;
  int64_t first_step_ = INT64_MAX;
  int64_t last_step_ = -1;
  bool has_compiled_code_ = false;
  bool has_replays_ = false;
  bool has_other_layouts_ = false;
};

}  // namespace simple_trace::model
