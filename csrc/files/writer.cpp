#include "files/writer.h"

#include <fcntl.h>
#include <sys/xattr.h>
#include <xxhash.h>

#include <cstring>
#include <system_error>

#include "files/names.h"

namespace simple_trace::files {
namespace {

constexpr const char* kAttribute = "user.simple_trace";

uint64_t checksum_of(const Writer& writer) {
  return XXH3_64bits(&writer.id, sizeof(writer) - sizeof(writer.checksum));
}

}  // namespace

std::string_view Writer::host_name() const {
  return {host.data(), strnlen(host.data(), host.size())};
}

bool Writer::named(const std::filesystem::path& path) const {
  return name == hash_of(original_name(path)) || name == hash_of(path.filename().native());
}

uint64_t hash_of(std::string_view text) {
  return XXH3_64bits(text.data(), text.size());
}

std::optional<Writer> read_writer(OwnFile& file, Kept kept) {
  Writer writer;
  const size_t bytes = kept == Kept::InHeader
                           ? file.read_at(Writer::kOffset, &writer, sizeof(writer))
                           : fgetxattr(file.descriptor(), kAttribute, &writer, sizeof(writer));
  const bool sound = bytes == sizeof(writer) && writer.checksum == checksum_of(writer);
  return sound ? std::optional(writer) : std::nullopt;
}

std::optional<Writer> read_writer(const std::filesystem::path& path, Kept kept) {
  try {
    OwnFile file(path, O_RDONLY | O_NONBLOCK);
    return read_writer(file, kept);
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

void write_writer(OwnFile& file, Kept kept, Writer writer) {
  writer.checksum = checksum_of(writer);
  if (kept == Kept::InHeader) return file.write_at(Writer::kOffset, &writer, sizeof(writer));
  // A failure is ignored, because the lock still shows that the file is in use.
  fsetxattr(file.descriptor(), kAttribute, &writer, sizeof(writer), 0);
}

}  // namespace simple_trace::files
