#pragma once

#include "base/fault_guard.h"
#include "base/own_file.h"
#include "recording/files/writer_info.h"

namespace simple_trace::files {

// The WriterInfo in a recording's header, mapped into memory so that changing its state is quick.
class MappedWriter {
 public:
  explicit MappedWriter(OwnFile& file);
  ~MappedWriter();
  MappedWriter(const MappedWriter&) = delete;
  MappedWriter& operator=(const MappedWriter&) = delete;

  // Returns false if the file could not be mapped, or no longer has the WriterInfo with this id.
  bool set_state(uint64_t id, WriterInfo::State state);

 private:
  void* mapping_;
  FaultGuard guard_;
};

}  // namespace simple_trace::files
