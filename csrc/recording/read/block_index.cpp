#include "recording/read/block_index.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>

#include <cstring>
#include <map>
#include <thread>

#include "base/text.h"

namespace simple_trace::recording {
namespace {

constexpr size_t kMaxStreams = 1 << 20;
constexpr uint64_t kHeaderSizeInVersion1 = offsetof(FileHeader, streams);

bool is_sound(const BlockHeader& header, uint64_t room) {
  return (header.state == BlockHeader::kOpen || header.state == BlockHeader::kSealed) &&
         header.header_checksum == header.expected_header_checksum() &&
         sizeof(header) + header.used <= room;
}

// A running writer may be in the middle of changing what `read` reads.
template <class Read>
auto read_patiently(const Read& read) {
  auto result = read();
  for (int attempt = 1; !result && attempt < 3; ++attempt) {
    std::this_thread::yield();
    result = read();
  }
  return result;
}

bool fits_checksum(const BlockHeader& block, std::string& records, bool is_running) {
  // The writer stores the final checksum just before it marks the block as sealed.
  if (block.checksum == XXH3_64bits(records.data(), records.size())) return true;
  if (block.state == BlockHeader::kSealed) return false;
  if (!is_running) return true;
  const size_t size = records.size();
  records.resize(size + sizeof(uint64_t));
  const uint64_t expected = RunningChecksum().value_for(records.data(), size);
  records.resize(size);
  return block.checksum == expected;
}

// Why a file that starts like this is no recording, and what to do about it.
std::string what_it_is_instead(std::string_view start) {
  constexpr std::array<std::string_view, 3> kPackers[] = {{"\x1f\x8b", "gzip", "gunzip"},
                                                          {"\x28\xb5\x2f\xfd", "zstd", "unzstd"},
                                                          {"\xfd\x37zXZ", "xz", "unxz"},
                                                          {"BZh", "bzip2", "bunzip2"}};
  for (const auto& [magic, packer, unpacker] : kPackers) {
    if (start.starts_with(magic))
      return fmt::format("is compressed with {}: unpack it first, with {}", packer, unpacker);
  }
  return start.find(" OP: ") != std::string_view::npos
             ? "is a text trace, not a recording: trace again with output=run.trace"
             : "is not a recording: make one with SIMPLE_TRACE=output=run.trace";
}

}  // namespace

BlockIndex::BlockIndex(const std::filesystem::path& path, Extent extent) {
  read_file_header(path);
  if (extent == kWhole && header_.is_sound()) find_blocks();
}

void BlockIndex::read_file_header(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& reason) {
    throw Refusal(quote(path.native()) + " " + reason);
  };
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) refuse("cannot be read as a recording: " + error.message());
  try {
    file_ = std::make_unique<OwnFile>(path, O_RDONLY);
  } catch (const std::system_error& failure) {
    refuse("cannot be opened: " + failure.code().message());
  }

  std::string start(4096, '\0');
  start.resize(read_at(0, start.data(), start.size()));
  // The writer's field is stored first, and the disk may have had no room for the rest.
  if (start.size() <= FileHeader::kSizeWithWriter && start.find_first_not_of('\0') >= kMagic.size())
    start.clear();
  if (!std::string_view(kMagic.data(), kMagic.size()).starts_with(start.substr(0, kMagic.size()))) {
    refuse(what_it_is_instead(start));
  }
  cut = start.size() < kHeaderSizeInVersion1;
  if (cut) return;
  std::memcpy(static_cast<void*>(&header_), start.data(), std::min(start.size(), sizeof(header_)));
  if (header_.version > kVersion) {
    refuse(
        fmt::format("has a newer format (version {}; this release reads up to {}): upgrade "
                    "torch-simple-trace",
                    header_.version, kVersion));
  }
  if (!header_.is_sound()) refuse("is a recording whose header is damaged: fetch another copy");
  // Measured again, since a running writer grows the file before it updates the header.
  size_ = file_->size();
  cut = size_ < std::max(header_.length, slot_offset(0));
  trimmed = header_.overwritten > 0;
  if (header_.version > 1) {
    writer = read_patiently([&] { return read_writer(*file_, files::InfoPlace::InHeader); });
    has_damaged_header = !writer;
  }
  if (has_manifest()) {
    const auto found = read_patiently([&] { return read_manifest(*file_); });
    has_damaged_header |= !found || header_.overwritten > header_.blocks;
    manifest = found.value_or(Manifest{});
  }
}

uint64_t BlockIndex::slot_offset(uint64_t slot) const {
  if (has_manifest()) return header_.slot_offset(slot);
  const uint64_t first = header_.version == 1 ? kHeaderSizeInVersion1 : FileHeader::kSizeWithWriter;
  return first + slot * header_.slot_size;
}

void BlockIndex::find_blocks() {
  std::map<uint32_t, Stream> by_id;
  const uint64_t end = std::min(size_, std::max<uint64_t>(header_.length, kMaxSlotSize));
  for (uint64_t slot = 0; slot_offset(slot) < end; ++slot) {
    const uint64_t slot_end = slot_offset(slot + 1);
    BlockHeader header;
    for (uint64_t at = slot_offset(slot); at + sizeof(header) <= slot_end; at += header.extent()) {
      if (read_at(at, &header, sizeof(header)) < sizeof(header) || header.state == 0) break;
      if (!is_sound(header, slot_end - at)) {
        note_damage(at);
        break;
      }
      Stream& stream =
          by_id
              .try_emplace(header.stream,
                           Stream{header.stream, {header.pid, header.tid, header.rank}, {}})
              .first->second;
      stream.blocks.push_back({at, header.time_ns, header.number});
      detail_bits |= header.details;
      ++blocks;
      stream.has_open_block |= header.state == BlockHeader::kOpen;
      if (header.state == BlockHeader::kOpen) break;
    }
    if (by_id.size() > kMaxStreams) throw Refusal("the recording has over 2^20 streams");
  }

  size_t missing = 0;
  for (auto& [id, stream] : by_id) {
    std::ranges::sort(stream.blocks, {}, &BlockEntry::number);
    // The writer may have died while it was moving a slot.
    stream.blocks.erase(std::ranges::unique(stream.blocks, {}, &BlockEntry::number).begin(),
                        stream.blocks.end());
    // A process may learn its rank only after its first ops.
    if (writer && writer->rank != process::kNoRank && writer->pid == stream.thread.pid)
      stream.thread.rank = writer->rank;
    missing += std::max<size_t>(size_t{stream.blocks.back().number} + 1, stream.blocks.size()) -
               stream.blocks.size();
    streams.push_back(std::move(stream));
  }
  count_missing_blocks(missing);
  std::ranges::stable_sort(streams, {},
                           [](const Stream& stream) { return stream.blocks[0].time_ns; });
}

void BlockIndex::count_missing_blocks(size_t gaps_in_streams) {
  if (has_manifest()) {
    FileHeader now;
    read_at(0, &now, sizeof(now));
    // A running writer may have dropped blocks since the search began, or shortened the file.
    const uint64_t dropped = std::max(header_.overwritten, now.overwritten);
    cut &= now.length == header_.length || file_->size() < now.length;
    trimmed = dropped > 0 && blocks < now.blocks;
    if (!cut && blocks + dropped < header_.blocks) missing_ = header_.blocks - blocks - dropped;
  } else if (!trimmed && !cut) {
    missing_ = gaps_in_streams;
  }
}

bool BlockIndex::read(const Stream& stream, const BlockEntry& entry, std::string& records) {
  BlockHeader header;
  const auto is_still_there = [&] {
    return read_at(entry.offset, &header, sizeof(header)) == sizeof(header) &&
           is_sound(header, header_.slot_size) && header.stream == stream.id &&
           header.number == entry.number;
  };
  if (is_still_there()) {
    const BlockHeader first = header;
    // The writer stores an open block's running checksum first, and its length after that.
    const bool is_running = first.state == BlockHeader::kOpen && has_manifest();
    const uint32_t covered = RunningChecksum::bytes_covered_by(first.checksum);
    const uint32_t used = is_running && covered <= header_.slot_size ? covered : first.used;
    records.resize(used);
    records.resize(read_at(entry.offset + sizeof(header), records.data(), records.size()));
    const bool whole = records.size() == used;
    cut |= !whole;
    if (is_still_there()) return !whole || fits_checksum(first, records, is_running);
  }
  // A running writer has used the slot again.
  trimmed = true;
  records.clear();
  return true;
}

}  // namespace simple_trace::recording
