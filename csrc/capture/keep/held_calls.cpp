#include "capture/keep/held_calls.h"

namespace simple_trace::capture {

void HeldCalls::add(const Call& call, CallSnapshot call_snapshot) {
  size_t copied_bytes = 0;
  for (TensorSnapshot::Piece& piece : call_snapshot.arguments.pieces) {
    if (piece.copy) copied_bytes += piece.copy->size;
    if (!piece.loan) continue;
    const c10::Storage& storage = piece.loan->storage;
    // The model keeps its parameters alive anyway.
    const Lent lent{piece.loan, piece.is_parameter ? 0 : storage.nbytes()};
    const auto [known, is_new] = loans_.try_emplace(storage.unsafeGetStorageImpl(), lent);
    if (is_new) bytes_ += lent.bytes;
    piece.loan = known->second.loan;
  }
  bytes_ += copied_bytes;
  calls_.emplace(CallId::of(call), Held{std::move(call_snapshot), copied_bytes});
}

const CallSnapshot* HeldCalls::find(const Call& call) const {
  const auto found = calls_.find(CallId::of(call));
  return found != calls_.end() ? &found->second.call_snapshot : nullptr;
}

void HeldCalls::release(const Call& call) {
  auto held = calls_.extract(CallId::of(call));
  if (!held) return;
  bytes_ -= held.mapped().copied_bytes;
  for (const TensorSnapshot::Piece& piece : held.mapped().call_snapshot.arguments.pieces) {
    const bool is_last_user = piece.loan.use_count() == 2 && piece.loan->storage;
    if (is_last_user) give_up(piece.loan->storage.unsafeGetStorageImpl());
  }
}

void HeldCalls::give_up(const c10::StorageImpl* storage) {
  auto lent = loans_.extract(storage);
  if (!lent) return;
  bytes_ -= lent.mapped().bytes;
  released.push_back(std::exchange(lent.mapped().loan->storage, {}));
}

}  // namespace simple_trace::capture
