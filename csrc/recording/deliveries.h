#pragma once

#include <string>

#include "recording/block_index.h"
#include "recording/bytes.h"

namespace simple_trace::recording {

// Runs ahead in a stream to find the figures that a device delivered after their op had returned.
class Deliveries {
 public:
  Deliveries(BlockIndex& index, const Stream& stream) : index_(index), stream_(stream) {}

  // Tickets must be asked for in rising order. `block` is where this one was promised.
  values::Figures find(uint64_t ticket, size_t block);

 private:
  BlockIndex& index_;
  const Stream& stream_;
  size_t next_block_ = 0;
  std::string records_;
  ByteReader unread_;
};

}  // namespace simple_trace::recording
