#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "recording/format.h"
#include "trace/destination.h"

namespace simple_trace::recording {

// A recording open for writing. It lends its threads blocks of memory mapped from the file, so
// whatever they have appended survives the death of the process.
class BlockFile {
 public:
  // Part of the file that one thread is filling.
  class Block {
   public:
    // Whether the records fitted. Either all of them are in the file afterwards, or none.
    bool append(std::string_view records);
    [[nodiscard]] bool is_open() const { return header_ != nullptr; }

   private:
    friend BlockFile;

    BlockHeader* header_ = nullptr;
    uint64_t identity_ = 0;  // the checksum of its header
    uint32_t capacity_ = 0;
    uint64_t slot_ = 0;
    uint32_t start_ = 0;  // within the slot
    void* mapping_ = nullptr;
    size_t mapped_bytes_ = 0;
  };

  // Goes on from where this process left the file, if it has written to it before. A `keep` of 0
  // lets it grow without bound. Like open(), it throws std::system_error.
  BlockFile(const Destination::File& file, uint64_t keep);
  ~BlockFile();
  BlockFile(const BlockFile&) = delete;
  BlockFile& operator=(const BlockFile&) = delete;

  [[nodiscard]] uint32_t slot_size() const;
  uint32_t new_stream();
  // Unless `whole_slot`, the block may be what an ended thread left of its slot.
  Block open(BlockHeader header, bool whole_slot);
  // Seals the block and leaves it closed. With `last`, the file is also trimmed if it can be.
  void close(Block& block, bool last);

 private:
  struct Layout;

  void check(int error) const;
  [[nodiscard]] bool still_holds(const Block& block) const;
  void reserve(uint64_t slot);
  void write_header();

  int descriptor_;
  std::string name_;
  uint64_t keep_;
  uint32_t forks_ = process::forks;
  std::shared_ptr<Layout> layout_;
};

}  // namespace simple_trace::recording
