#pragma once

#include <sys/mman.h>

#include <cstring>

#include "base/fault_guard.h"
#include "base/own_file.h"
#include "recording/files/writer_info.h"

namespace simple_trace::files {

// The WriterInfo in a recording's header, mapped into memory so that changing its state is quick.
class MappedWriter {
 public:
  explicit MappedWriter(OwnFile& file)
      : mapping_(mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(),
                      0)) {}

  ~MappedWriter() {
    if (mapping_ != MAP_FAILED) munmap(mapping_, kMappedBytes);
  }

  MappedWriter(const MappedWriter&) = delete;
  MappedWriter& operator=(const MappedWriter&) = delete;

  // Returns false if the file could not be mapped, or no longer has the WriterInfo with this id.
  bool set_state(uint64_t id, WriterInfo::State state) {
    if (mapping_ == MAP_FAILED) return false;
    char* const in_file = static_cast<char*>(mapping_) + WriterInfo::kOffset;
    bool is_ours = false;
    // Before tracing starts, the caller has only just seen that the file is whole.
    if (state != WriterInfo::State::Tracing) guard_.arm({SIGBUS});
    const bool survived = guard_.run([&] {
      WriterInfo writer;
      std::memcpy(static_cast<void*>(&writer), in_file, sizeof(writer));
      is_ours = writer.id == id && writer.checksum == checksum_of(writer);
      if (!is_ours) return;
      writer.state = state;
      writer.checksum = checksum_of(writer);
      std::memcpy(in_file, &writer, sizeof(writer));
    });
    return survived && is_ours;
  }

 private:
  static constexpr size_t kMappedBytes = WriterInfo::kOffset + sizeof(WriterInfo);

  void* mapping_;
  FaultGuard guard_;
};

}  // namespace simple_trace::files
