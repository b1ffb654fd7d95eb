#pragma once

#include "base/fault_guard.h"
#include "base/own_file.h"
#include "files/writer.h"

namespace simple_trace::files {

// The Writer in a recording's header, mapped into memory so that changing its state is quick.
class MappedWriter {
 public:
  explicit MappedWriter(OwnFile& file);
  ~MappedWriter();
  MappedWriter(const MappedWriter&) = delete;
  MappedWriter& operator=(const MappedWriter&) = delete;

  // Returns false if the file could not be mapped, or no longer has the Writer with this id.
  bool set_state(uint64_t id, Writer::State state);

 private:
  void* mapping_;
  FaultGuard guard_;
};

}  // namespace simple_trace::files
