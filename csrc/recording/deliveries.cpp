#include "recording/deliveries.h"

#include <algorithm>

#include "recording/value_codec.h"

namespace simple_trace::recording {

values::Figures Deliveries::find(uint64_t ticket, size_t block) {
  const values::Figures never_arrived{.gap = values::Gap::NeverArrived};
  while (true) {
    if (unread_.empty()) {
      next_block_ = std::max(next_block_, block);
      if (next_block_ == stream_.blocks.size()) return never_arrived;
      const bool sound = index_.read(stream_, stream_.blocks[next_block_++], records_);
      unread_ = sound ? ByteReader(records_) : ByteReader();
      continue;
    }
    try {
      const ByteReader before = unread_;
      const uint64_t kind = unread_.number();
      ByteReader payload(unread_.text());
      if (kind != static_cast<uint64_t>(Record::Delivery)) continue;
      const uint64_t delivered = payload.number();
      if (delivered == ticket) return decode_figures(payload);
      if (delivered < ticket) continue;
      unread_ = before;
      return never_arrived;
    } catch (const Malformed&) {
      unread_ = {};
    }
  }
}

}  // namespace simple_trace::recording
