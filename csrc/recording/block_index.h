#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "recording/format.h"
#include "recording/read_event.h"
#include "trace/details.h"
#include "trace/gaps.h"

namespace simple_trace::recording {

struct BlockPlace {
  uint64_t offset;
  int64_t time_ns;
  uint32_t number;
};

// The blocks that one thread wrote under one enabling, in order. Some may be missing.
struct Stream {
  uint32_t id = 0;
  ThreadId thread;
  std::vector<BlockPlace> blocks;
};

// A recording open for reading: where its blocks are, and what is wrong with it. The writer may
// still be running.
class BlockIndex {
 public:
  // Throws Refusal, saying what the file is instead.
  explicit BlockIndex(const std::filesystem::path& path);

  // Fills `records`, with nothing if the block has since been overwritten. False if it is damaged.
  bool read(const Stream& stream, const BlockPlace& place, std::string& records);

  void note_damage(uint64_t offset) {
    damaged_slots_.insert((offset - sizeof(header_)) / header_.slot_size);
  }
  // A block whose header is lost also shows as a gap in its stream, so the two counts overlap.
  [[nodiscard]] size_t damaged() const { return std::max(damaged_slots_.size(), missing_); }

  std::vector<Stream> streams;  // in the order they began
  Details details;              // what any of them holds
  std::vector<GapCount> gaps;   // among what has been read
  size_t blocks = 0;
  bool cut = false;
  bool trimmed = false;  // `keep` has dropped its start

 private:
  void read_file_header(const std::filesystem::path& path);
  void find_blocks();
  size_t read_at(uint64_t offset, void* data, size_t bytes);

  std::ifstream file_;
  uint64_t size_ = 0;
  FileHeader header_;
  std::set<uint64_t> damaged_slots_;
  size_t missing_ = 0;
};

}  // namespace simple_trace::recording
