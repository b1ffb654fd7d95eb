#include "recording/files/mapped_writer.h"

#include <sys/mman.h>

#include <cstring>

namespace simple_trace::files {
namespace {

constexpr size_t kMappedBytes = WriterInfo::kOffset + sizeof(WriterInfo);

}  // namespace

MappedWriter::MappedWriter(OwnFile& file)
    : mapping_(
          mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0)) {}

MappedWriter::~MappedWriter() {
  if (mapping_ != MAP_FAILED) munmap(mapping_, kMappedBytes);
}

bool MappedWriter::set_state(uint64_t id, WriterInfo::State state) {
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

}  // namespace simple_trace::files
