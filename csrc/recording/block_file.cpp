#include "recording/block_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "trace/held_signals.h"
#include "trace/spelling.h"

namespace simple_trace::recording {
namespace {

// Enough slots that idle threads, which hold one each, leave most of `keep` to the busy ones.
constexpr uint64_t kSlotsWhenKeeping = 32;

uint32_t slot_size_for(uint64_t keep) {
  if (keep == 0) return kMaxSlotSize;
  return std::clamp<uint64_t>(std::bit_floor(keep / kSlotsWhenKeeping), kMinSlotSize, kMaxSlotSize);
}

}  // namespace

// Guarded by process::mutex().
struct BlockFile::Layout {
  FileHeader header;
  uint64_t slots = 0;
  uint32_t streams = 0;
  std::deque<uint64_t> closed;         // oldest first; tracked only for `keep`
  std::map<uint64_t, uint32_t> spare;  // closed slots with room left, and where that starts
};

bool BlockFile::Block::append(std::string_view records) {
  if (header_ == nullptr || records.size() > capacity_ - header_->used) return false;
  std::ranges::copy(records, reinterpret_cast<char*>(header_ + 1) + header_->used);
  std::atomic_ref(header_->used).store(header_->used + records.size(), std::memory_order_release);
  return true;
}

BlockFile::BlockFile(const Destination::File& file, uint64_t keep)
    : descriptor_(file.descriptor), name_(quote(file.path.native())), keep_(keep) {
  const std::lock_guard lock(process::mutex());
  static auto& layouts = *new std::map<std::string, std::shared_ptr<Layout>>;
  std::shared_ptr<Layout>& layout = layouts[file.path.native()];
  if (!layout || lseek(descriptor_, 0, SEEK_END) <= 0) {
    layout = std::make_shared<Layout>();
    layout->header.slot_size = slot_size_for(keep);
  }
  layout_ = layout;
}

BlockFile::~BlockFile() {
  ::close(descriptor_);
}

uint32_t BlockFile::slot_size() const {
  return layout_->header.slot_size;
}

uint32_t BlockFile::new_stream() {
  const std::lock_guard lock(process::mutex());
  return layout_->streams++;
}

void BlockFile::check(int error) const {
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot write to " + name_);
}

// Without this, a full disk would arrive as SIGBUS in the middle of a record.
void BlockFile::reserve(uint64_t slot) {
  FileHeader& header = layout_->header;
  const HeldSignals signals;
  if (header.length == 0) {
    header.length = sizeof(header);
    write_header();
  }
  const int error = posix_fallocate(descriptor_, header.slot_offset(slot), header.slot_size);
  if (error != 0) signals.discard();
  check(error);
  header.length = std::max(header.length, header.slot_offset(slot + 1));
  write_header();
}

void BlockFile::write_header() {
  check(pwrite(descriptor_, &layout_->header, sizeof(FileHeader), 0) < 0 ? errno : 0);
}

BlockFile::Block BlockFile::open(BlockHeader header, bool whole_slot) {
  const std::lock_guard lock(process::mutex());
  Layout& layout = *layout_;
  Block block;
  block.slot_ = layout.slots;
  const bool full = keep_ != 0 && layout.header.slot_offset(layout.slots + 1) > keep_;
  if (!whole_slot && !layout.spare.empty()) {
    std::tie(block.slot_, block.start_) = *layout.spare.rbegin();
  } else if (full && !layout.closed.empty()) {
    block.slot_ = layout.closed.front();
    ++layout.header.overwritten;
  }
  reserve(block.slot_);

  const uint64_t offset = layout.header.slot_offset(block.slot_) + block.start_;
  const uint64_t into_page = offset % sysconf(_SC_PAGESIZE);
  const uint32_t size = slot_size() - block.start_;
  block.mapped_bytes_ = into_page + size;
  block.mapping_ = mmap(nullptr, block.mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED,
                        descriptor_, static_cast<off_t>(offset - into_page));
  check(block.mapping_ == MAP_FAILED ? errno : 0);
  block.header_ = reinterpret_cast<BlockHeader*>(static_cast<char*>(block.mapping_) + into_page);
  block.capacity_ = size - sizeof(BlockHeader);
  layout.spare.erase(block.slot_);
  std::erase(layout.closed, block.slot_);
  if (block.slot_ == layout.slots) {
    ++layout.slots;
  } else if (block.start_ == 0) {
    std::atomic_ref(block.header_->state).store(0);
    std::memset(static_cast<void*>(block.header_), 0, size);
  }
  header.header_checksum = header.expected_header_checksum();
  *block.header_ = header;
  block.identity_ = header.header_checksum;
  std::atomic_ref(block.header_->state).store(BlockHeader::kOpen, std::memory_order_release);
  return block;
}

// An idle thread closes its block long after tracing has ended, and the file may have been cut or
// rewritten since. Touching the mapping would then raise SIGBUS, or spoil the new contents.
bool BlockFile::still_holds(const Block& block) const {
  const std::lock_guard lock(process::mutex());
  const auto offset = static_cast<off_t>(layout_->header.slot_offset(block.slot_) + block.start_);
  BlockHeader found;
  return pread(descriptor_, &found, sizeof(found), offset) == sizeof(found) &&
         found.header_checksum == block.identity_ &&
         std::cmp_greater_equal(lseek(descriptor_, 0, SEEK_END), layout_->header.length);
}

void BlockFile::close(Block& block, bool last) {
  if (!block.is_open()) return;
  // In a forked child the block is still the parent's.
  if (forks_ == process::forks && still_holds(block)) {
    BlockHeader& header = *block.header_;
    header.checksum = XXH3_64bits(&header + 1, header.used);
    std::atomic_ref(header.state).store(BlockHeader::kSealed, std::memory_order_release);

    const uint32_t end = block.start_ + header.extent();
    const std::lock_guard lock(process::mutex());
    Layout& layout = *layout_;
    if (keep_ != 0) layout.closed.push_back(block.slot_);
    if (last && end <= slot_size() / 4 * 3) layout.spare[block.slot_] = end;
    if (last && block.slot_ + 1 == layout.slots) {
      layout.header.length = layout.header.slot_offset(block.slot_) + end;
      write_header();
      check(ftruncate(descriptor_, static_cast<off_t>(layout.header.length)) != 0 ? errno : 0);
    }
  }
  munmap(block.mapping_, block.mapped_bytes_);
  block = {};
}

}  // namespace simple_trace::recording
