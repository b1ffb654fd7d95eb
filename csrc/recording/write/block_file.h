#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/fault_guard.h"
#include "recording/files/output_file.h"
#include "recording/format.h"
#include "recording/write/slots.h"

namespace simple_trace::recording {

// A recording open for writing. It lends its threads blocks of memory mapped from the file, so
// whatever they have appended survives the death of the process. Everything here throws if the file
// cannot be written, or if something else has cut or rewritten it.
class BlockFile {
 public:
  // Part of the file that one thread is filling.
  class Block {
   public:
    [[nodiscard]] bool is_open() const { return header_ != nullptr; }
    // Each thread has its own signal mask, so the guard must be armed again.
    void change_thread() { armed_ns_ = 0; }

   private:
    friend BlockFile;

    BlockHeader* header_ = nullptr;
    uint64_t identity_ = 0;  // the checksum of its header
    uint32_t used_ = 0;
    RunningChecksum checksum_;
    uint32_t capacity_ = 0;
    uint32_t reserved_ = 0;  // of the capacity
    Slots::Space space_;
    uint64_t offset_ = 0;
    GuardedMapping mapping_;
    bool is_shared_ = true;  // or else the memory is only a copy of what is in the file
    FaultGuard guard_;
    int64_t armed_ns_ = 0;
    int64_t appended_ns_ = 0;
  };

  // Goes on from the end of what the file holds. With a `keep` of 0, only the disk bounds it.
  BlockFile(std::shared_ptr<files::OutputFile> output_file, uint64_t keep);

  [[nodiscard]] uint32_t slot_size() const { return slots_->header.slot_size; }
  [[nodiscard]] files::OutputFile& output_file() const { return *output_file_; }
  [[nodiscard]] uint64_t keep() const { return keep_; }
  uint32_t new_stream();
  void note_training();
  // Merges it into the file's manifest.
  void add_to_manifest(const Manifest& news);
  // Unless `whole_slot` is set, the block may be the rest of a slot whose thread has ended.
  Block open(BlockHeader header, bool whole_slot);
  // Whether the records fitted in the open block. Either all of them are in the file afterwards, or
  // none.
  bool append(Block& block, std::string_view records, int64_t time_ns);
  // Says that the thread has run none of the program's code since it last appended.
  static void note_no_pause(Block& block, int64_t time_ns) { block.appended_ns_ = time_ns; }
  // Seals the block and leaves it closed. With `last`, the file is also trimmed if it can be.
  void close(Block& block, bool last);

 private:
  Block take_space(bool whole_slot);
  void note_full_disk();
  // Returns false if the disk has no room, and then lowers the limit for later blocks.
  bool reserve(Block& block, size_t bytes);
  void map(Block& block);
  // Returns false if the block is no longer this one's.
  static bool store(Block& block, std::string_view records);
  void write_through(const Block& block, std::string_view records);
  void seal(Block& block, bool last);
  // Works out this file's share of `keep` again, if that is `urgent` or has not been done lately.
  void update_limit(bool urgent);
  void check_intact();
  [[noreturn]] void give_up();

  std::shared_ptr<files::OutputFile> output_file_;
  uint64_t keep_;
  uint32_t forks_ = process::forks;
  std::shared_ptr<Slots> slots_;
  uint64_t limit_ = UINT64_MAX;  // from `keep`
  int64_t next_scan_ns_ = 0;
};

}  // namespace simple_trace::recording
