#include "recording/manifest.h"

#include <array>
#include <cstring>

#include "base/text.h"
#include "recording/bytes.h"
#include "recording/format.h"

namespace simple_trace::recording {
namespace {

struct StoredManifest {
  static constexpr uint64_t kOffset = FileHeader::kSizeWithWriter;

  uint64_t checksum = 0;
  std::array<char, FileHeader::kSizeWithManifest - kOffset - sizeof(checksum)> bytes{};

  [[nodiscard]] uint64_t expected_checksum() const {
    return XXH3_64bits(bytes.data(), bytes.size());
  }
};

enum class Entry : uint8_t { End, Loss, Skip };

}  // namespace

std::optional<Manifest> read_manifest(OwnFile& file) try {
  StoredManifest stored;
  file.read_at(StoredManifest::kOffset, &stored, sizeof(stored));
  if (stored.checksum != stored.expected_checksum()) return std::nullopt;
  ByteReader in({stored.bytes.data(), stored.bytes.size()});
  Manifest manifest{.has_stopped = in.number() != 0,
                    .keep = std::string(in.text()),
                    .ranks = std::string(in.text())};
  while (const uint64_t kind = in.number()) {
    const std::string_view rule = in.text();
    const std::string_view text = in.text();
    kind == static_cast<uint64_t>(Entry::Skip) ? manifest.coverage.skip(rule, text)
                                               : manifest.coverage.lose(text);
  }
  return manifest;
} catch (const Malformed&) {
  return std::nullopt;
}

void write_manifest(OwnFile& file, const Manifest& manifest) {
  StoredManifest stored;
  ByteWriter out;
  out.number(manifest.has_stopped ? 1 : 0);
  out.text(prefix(manifest.keep, kMaxTextLength));
  out.text(prefix(manifest.ranks, kMaxTextLength));
  const auto add = [&](Entry kind, std::string_view rule, std::string_view whole_text) {
    constexpr size_t kRoomForNumbers = 8;
    const std::string_view text = prefix(whole_text, kMaxTextLength);
    if (out.size() + rule.size() + text.size() + kRoomForNumbers > stored.bytes.size()) return;
    out.number(static_cast<uint64_t>(kind));
    out.text(rule);
    out.text(text);
  };
  for (const std::string& loss : manifest.coverage.losses()) add(Entry::Loss, {}, loss);
  for (const auto& [rule, reason] : manifest.coverage.skips()) add(Entry::Skip, rule, reason);
  std::memcpy(stored.bytes.data(), out.view().data(), out.size());
  stored.checksum = stored.expected_checksum();
  file.write_at(StoredManifest::kOffset, &stored, sizeof(stored));
}

}  // namespace simple_trace::recording
