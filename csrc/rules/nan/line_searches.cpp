#include "rules/nan/line_searches.h"

#include <cmath>

#include "model/operands.h"

namespace simple_trace::rules::nan {

void LineSearches::add(const Call& call) {
  has_run_optimizer_ |= call.where.phase == Phase::Optimizer;
  if (call.where.phase != Phase::Forward || !call.where.site->module.empty()) return;
  if (model::hands_values_to_program(call) && !call.arguments.empty()) {
    (call.arguments[0].tensor.elements() == 1 ? has_read_number_ : has_read_array_) = true;
  } else if (has_run_backward_ && call.depth == 0 && call.op->has(Fact::Mul, Fact::AddsScaled)) {
    note_move(call);
  }
}

// A shorter move in the same direction takes back the last one.
void LineSearches::note_move(const Call& call) {
  constexpr size_t kMostMoves = 1000;
  const Values& arguments = call.arguments;
  if (arguments.size() < 2 || moves_.size() == kMostMoves) return;
  const Value& direction = arguments[arguments.size() - 2];
  const std::optional<double> factor = model::number_in(arguments[arguments.size() - 1]);
  if (!factor || !model::has_storage(direction) || direction.tensor.written ||
      direction.tensor.in_graph)
    return;
  const Move move{std::abs(*factor), tracker_.newest_origin()};
  Move& last =
      moves_.try_emplace({call.where.site, storages_.id_of(direction.tensor)}, move).first->second;
  if (move.length < last.length) {
    has_backtracked_ = true;
    pending_.drop_newer_than(last.newest_origin);
  }
  last = move;
}

void LineSearches::backward_began(bool has_finite_loss) {
  moves_.clear();
  is_outside_torch_ =
      has_run_backward_ && !has_run_optimizer_ && has_read_number_ && has_read_array_;
  has_read_number_ = has_read_array_ = false;
  has_run_backward_ = true;
  if (is_outside_torch_ && has_finite_loss) pending_.note_retry();
}

}  // namespace simple_trace::rules::nan
