#include "dispatch/input_figures.h"

#include <algorithm>
#include <mutex>

#include "dispatch/fill_figures.h"
#include "dispatch/known_storages.h"

namespace simple_trace::dispatch {
namespace {

// Sets `is_new`, and returns whether the storage's values had been shown before `shown` is applied.
bool meet(const Frame& frame, const at::Tensor& tensor, TensorInfo& info,
          std::optional<bool> shown) {
  const std::lock_guard lock(process::mutex());
  const auto [entry, is_new] = KnownStorages::of_session(frame.lane->session().id)
                                   .meet(tensor.unsafeGetTensorImpl()->unsafe_storage());
  info.is_new = is_new;
  return std::exchange(entry->shown, shown.value_or(entry->shown));
}

}  // namespace

void read_new_inputs(Frame& frame, const std::vector<DescribedTensor>& arguments) {
  const Op& op = *frame.call.op;
  const bool examines = op.is(Op::kExamines) && (frame.parent == nullptr || !op.is(Op::kView));
  // A view may be of memory that is still to be filled, and the ops inside a composite do the
  // reading.
  if (frame.inside_kernel || (op.is(Op::kView | Op::kDelegates) && !examines)) return;
  const values::Wanted wanted = frame.lane->session().details.figures;
  for (const auto& [tensor, position] : arguments) {
    TensorInfo& info = frame.call.arguments[position].tensor;
    if (info.storage == 0) continue;
    const bool is_read = !op.is(Op::kAllocation) && !(info.written && op.is(Op::kOverwrites));
    const bool shown = meet(frame, *tensor, info,
                            is_read && info.fills_storage ? std::optional(true) : std::nullopt);
    if (!is_read) continue;
    if (!shown || examines || op.is(Op::kCollective)) {
      fill_figures(*tensor, wanted, /*wait=*/false, info);
    } else if (wanted.summary && !info.written && tensor->is_cpu()) {
      frame.unread.emplace_back(position, *tensor);
    }
  }
}

void note_results(Frame& frame, const std::vector<DescribedTensor>& results) {
  const Op& op = *frame.call.op;
  if (frame.inside_kernel || (op.is(Op::kView | Op::kDelegates) && !op.is(Op::kBringsData))) return;
  bool all_finite = true;
  for (const auto& [tensor, position] : results) {
    TensorInfo& info = frame.call.results[position].tensor;
    if (info.storage == 0) continue;
    all_finite &= !info.figures.summary || info.figures.summary->all_finite();
    std::optional<bool> shown;
    if (op.is(Op::kCollective) || info.fills_storage) shown = info.has_figures();
    meet(frame, *tensor, info, shown);
  }
  if (!all_finite) read_other_inputs(frame);
}

void read_other_inputs(Frame& frame) {
  Values& arguments = frame.call.arguments;
  for (const auto& [position, tensor] : frame.unread) {
    TensorInfo& info = arguments[position].tensor;
    const bool since_written = std::ranges::any_of(arguments, [&](const Value& other) {
      return other.kind == Value::Kind::Tensor && other.tensor.written &&
             other.tensor.storage == info.storage;
    });
    if (!since_written)
      fill_figures(tensor, frame.lane->session().details.figures, /*wait=*/true, info);
    frame.call.arguments_reread = true;
  }
}

}  // namespace simple_trace::dispatch
