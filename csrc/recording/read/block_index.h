#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "recording/files/writer_info.h"
#include "recording/format.h"
#include "recording/manifest.h"
#include "recording/read/reader.h"

namespace simple_trace::recording {

struct BlockEntry {
  uint64_t offset;
  int64_t time_ns;
  uint32_t number;
};

// The blocks that one thread wrote in one session, in order. Some may be missing.
struct Stream {
  uint32_t id = 0;
  ThreadId thread;
  std::vector<BlockEntry> blocks;
  bool has_open_block = false;
};

// A recording open for reading: where its blocks are, and what is wrong with it. The writer may
// still be running.
class BlockIndex {
 public:
  enum Extent : uint8_t { kWhole, kOnlyHeader };

  // Throws Refusal, saying what the file is instead.
  explicit BlockIndex(const std::filesystem::path& path, Extent extent = kWhole);

  [[nodiscard]] const std::filesystem::path& path() const { return file_->path(); }
  [[nodiscard]] bool has_old_hash() const { return header_.version <= 2; }
  // Version 4 also brought the header's counts of blocks, and the checksums of open blocks.
  [[nodiscard]] bool has_manifest() const { return header_.version >= 4; }
  // Closes the file until it is next read.
  void close_file() { file_->release(); }

  // Fills `records`, or empties it if the block has been overwritten. Returns false if it is
  // damaged.
  bool read(const Stream& stream, const BlockEntry& entry, std::string& records);

  void note_damage(uint64_t offset) {
    damaged_slots_.insert((offset - slot_offset(0)) / header_.slot_size);
  }
  // A block whose header is lost also shows as a gap in its stream, so the two counts overlap.
  [[nodiscard]] size_t damaged() const { return std::max(damaged_slots_.size(), missing_); }

  std::vector<Stream> streams;  // in the order they began
  uint32_t detail_bits = 0;     // what any of them holds
  std::optional<files::WriterInfo> writer;
  Manifest manifest;
  size_t blocks = 0;
  bool cut = false;
  bool has_damaged_header = false;
  bool trimmed = false;  // its start was dropped to make room

 private:
  void read_file_header(const std::filesystem::path& path);
  [[nodiscard]] uint64_t slot_offset(uint64_t slot) const;
  void find_blocks();
  void count_missing_blocks(size_t gaps_in_streams);
  size_t read_at(uint64_t offset, void* data, size_t bytes) {
    return file_->read_at(offset, data, bytes);
  }

  std::unique_ptr<OwnFile> file_;
  uint64_t size_ = 0;
  FileHeader header_;
  std::set<uint64_t> damaged_slots_;
  size_t missing_ = 0;
};

}  // namespace simple_trace::recording
