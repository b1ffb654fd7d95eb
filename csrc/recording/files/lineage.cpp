#include "recording/files/lineage.h"

#include <spdlog/fmt/fmt.h>

#include <array>
#include <cstdlib>
#include <sstream>

#include "recording/files/writer_info.h"

namespace simple_trace::files {
namespace {

constexpr size_t kMaxOwnersLength = 2048;

std::string owners_text() {
  const char* text = std::getenv(kOwnersVariable);
  return text != nullptr ? text : "";
}

std::string key_for(const std::filesystem::path& output) {
  return fmt::format("[{:x} ", hash_of(output.native()));
}

}  // namespace

std::optional<OutputOwner> inherited_owner(const std::filesystem::path& output) {
  const std::string owners = owners_text();
  const std::string key = key_for(output);
  const size_t at = owners.find(key);
  if (at == std::string::npos) return std::nullopt;
  OutputOwner owner;
  std::istringstream fields(owners.substr(at + key.size()));
  if (!(fields >> owner.id >> owner.pid >> owner.rank >> owner.rank_from_launcher >> owner.task))
    return std::nullopt;
  return owner;
}

void tell_descendants(const std::filesystem::path& output, const OutputOwner& owner) {
  std::string owners = owners_text();
  const std::string key = key_for(output);
  if (const size_t at = owners.find(key); at != std::string::npos)
    owners.erase(at, owners.find('[', at + 1) - at);
  owners += fmt::format("{}{} {} {} {} {}]", key, owner.id, owner.pid, owner.rank,
                        owner.rank_from_launcher, owner.task);
  if (owners.size() > kMaxOwnersLength)
    owners.erase(0, owners.find('[', owners.size() - kMaxOwnersLength));
  // setenv() leaks, and a program may name a new output per request. The buffers take turns, since
  // another thread may be reading the one that is in the environment, or starting a child with it.
  static std::array<std::array<char, kMaxOwnersLength + 64>, 64> entries;
  static size_t turn = 0;
  auto& entry = entries[turn++ % entries.size()];
  *fmt::format_to(entry.data(), "{}={}", kOwnersVariable, owners) = '\0';
  putenv(entry.data());
}

}  // namespace simple_trace::files
