#include "recording/write/block_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/clock.h"
#include "base/messages.h"
#include "base/text.h"
#include "recording/files/heartbeat.h"

namespace simple_trace::recording {
namespace {

// Enough slots that idle threads, which hold one each, leave most of `keep` to the busy ones.
constexpr uint64_t kSlotsWhenKeeping = 32;
// A worker has only a share of `keep`.
constexpr uint64_t kWorkersSlotsWhenKeeping = 256;
// A thread checks that the program has not replaced our SIGBUS handler. It does so after any pause
// in which the program could have truncated the file, and regularly in case another process does.
constexpr int64_t kRearmAfterPauseNs = 15'000;
constexpr int64_t kRearmEveryNs = 1'000'000;
constexpr size_t kSmallGrowth = 32 << 10;
// Scanning the folder for workers' files may take at most one part in this many of the time.
constexpr int64_t kPauseBetweenScans = 100;

uint32_t slot_size_for(uint64_t keep, files::OutputFile& output_file) {
  const uint64_t slots = output_file.writer().is(files::WriterInfo::kWorker)
                             ? kWorkersSlotsWhenKeeping
                             : kSlotsWhenKeeping;
  const uint64_t size = std::min(keep != 0 ? keep / slots : UINT64_MAX,
                                 output_file.share_of_disk().allowed / kSlotsWhenKeeping);
  return std::clamp<uint64_t>(std::bit_floor(size), kMinSlotSize, kMaxSlotSize);
}

bool is_lack_of_room(const std::system_error& error) {
  const int number = error.code().value();
  return number == ENOSPC || number == EDQUOT || number == EFBIG;
}

// A reader may be looking, so the state changes only once the rest is there.
void write_block_header(OwnFile& file, uint64_t offset, const BlockHeader& header) {
  constexpr size_t kState = sizeof(header.state);
  file.write_at(offset + kState, reinterpret_cast<const char*>(&header) + kState,
                sizeof(header) - kState);
  file.write_at(offset, &header.state, kState);
}

}  // namespace

BlockFile::BlockFile(std::shared_ptr<files::OutputFile> output_file, uint64_t keep)
    : output_file_(std::move(output_file)), keep_(keep) {
  const std::lock_guard lock(process::mutex());
  if (!output_file_->layout.has_value()) {
    output_file_->layout =
        std::make_shared<Slots>(output_file_->file(), slot_size_for(keep, *output_file_));
  }
  slots_ = std::any_cast<std::shared_ptr<Slots>>(output_file_->layout);
}

uint32_t BlockFile::new_stream() {
  const std::lock_guard lock(process::mutex());
  return slots_->header.streams++;
}

[[gnu::noinline]] void BlockFile::note_training() {
  const std::lock_guard lock(process::mutex());
  output_file_->note_training();
}

void BlockFile::add_to_manifest(const Manifest& news) {
  const std::lock_guard lock(process::mutex());
  Manifest& manifest = slots_->manifest;
  const size_t entries_before = manifest.coverage.size();
  manifest.coverage.add(news.coverage);
  bool has_changed = manifest.coverage.size() != entries_before;
  has_changed |= news.has_stopped && !std::exchange(manifest.has_stopped, true);
  for (const auto text : {&Manifest::keep, &Manifest::ranks})
    has_changed |= !(news.*text).empty() && std::exchange(manifest.*text, news.*text) != news.*text;
  if (has_changed && forks_ == process::forks && output_file_->is_intact())
    write_manifest(output_file_->file(), manifest);
}

void BlockFile::check_intact() {
  if (!output_file_->is_intact() || output_file_->file().size() < slots_->header.length) give_up();
}

[[gnu::noinline]] void BlockFile::give_up() {
  const std::lock_guard lock(process::mutex());
  output_file_->abandon();
  throw std::runtime_error("cannot write to " + quote(output_file_->file().path().native()) +
                           ": it was cut or rewritten by something else, or its disk failed");
}

void BlockFile::update_limit(bool urgent) {
  if (keep_ == 0) return;
  // A process always gets at least half of `keep`, so below that its workers do not matter.
  const bool is_worker = output_file_->writer().is(files::WriterInfo::kWorker);
  if (!is_worker && slots_->header.length + slot_size() <= keep_ / 2) {
    limit_ = keep_ / 2;
    next_scan_ns_ = 0;
    return;
  }
  const int64_t start_ns = now_ns();
  if (!urgent && start_ns < next_scan_ns_) return;
  limit_ = std::max<uint64_t>(1, output_file_->share_of(keep_));
  next_scan_ns_ = start_ns + kPauseBetweenScans * (now_ns() - start_ns);
}

BlockFile::Block BlockFile::open(BlockHeader header, bool whole_slot) {
  const std::lock_guard lock(process::mutex());
  check_intact();
  update_limit(/*urgent=*/false);
  files::note_faults_in(*output_file_);
  Block block = take_space(whole_slot);
  header.state = BlockHeader::kOpen;
  header.checksum = RunningChecksum::kOfNothing;
  block.identity_ = header.header_checksum = header.expected_header_checksum();
  write_block_header(output_file_->file(), block.offset_, header);
  slots_->count_block();
  map(block);
  if (!block.is_shared_) *block.header_ = header;
  return block;
}

BlockFile::Block BlockFile::take_space(bool whole_slot) {
  // A quota shows only when it is hit, and the second attempt then drops old blocks instead.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const files::DiskShare::Limits disk = output_file_->share_of_disk();
    const uint64_t dropped_before = slots_->header.overwritten;
    Block block;
    block.space_ = slots_->take(std::min(limit_, disk.allowed), whole_slot);
    if (disk.allowed < limit_ && slots_->header.overwritten != dropped_before) note_full_disk();
    block.offset_ = slots_->header.slot_offset(block.space_.slot) + block.space_.start;
    block.capacity_ = slot_size() - block.space_.start - sizeof(BlockHeader);
    const uint64_t end = slots_->header.slot_offset(block.space_.slot + 1);
    if ((end <= slots_->header.length || end <= disk.at_most) && reserve(block, 0)) return block;
    slots_->give_back_unused(block.space_);
  }
  throw files::too_little_room_for(output_file_->file().path());
}

void BlockFile::note_full_disk() {
  Manifest news;
  news.coverage.lose(
      "the recording dropped its oldest calls to leave room on the disk: record to a larger disk, "
      "or choose what to keep with keep= or steps=");
  report_later(news.coverage.losses().front());
  add_to_manifest(news);
}

// A file that stays open between guards is not trimmed until the end, so it grows in small steps.
[[gnu::noinline]] bool BlockFile::reserve(Block& block, size_t bytes) {
  const std::lock_guard lock(process::mutex());
  check_intact();
  const uint32_t wanted = output_file_->was_opened_before()
                              ? std::min<size_t>(block.capacity_, bytes + kSmallGrowth)
                              : block.capacity_;
  try {
    slots_->reserve(block.space_.slot, block.space_.start + sizeof(BlockHeader) + wanted);
  } catch (const std::system_error& error) {
    if (!is_lack_of_room(error)) throw;
    output_file_->note_no_room();
    return false;
  }
  block.reserved_ = wanted;
  return true;
}

void BlockFile::map(Block& block) {
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  const uint64_t into_page = block.offset_ % sysconf(_SC_PAGESIZE);
  const size_t bytes = into_page + sizeof(BlockHeader) + block.capacity_;
  void* start = mmap(nullptr, bytes, kAccess, MAP_SHARED, output_file_->file().descriptor(),
                     static_cast<off_t>(block.offset_ - into_page));
  block.is_shared_ = start != MAP_FAILED;
  if (!block.is_shared_) start = mmap(nullptr, bytes, kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    throw std::system_error(errno, std::generic_category(), "no memory for the recording");
  block.mapping_ = guard_mapping(start, bytes);
  block.header_ = reinterpret_cast<BlockHeader*>(static_cast<char*>(start) + into_page);
}

[[gnu::always_inline]] inline bool BlockFile::store(Block& block, std::string_view records) {
  BlockHeader& header = *block.header_;
  // After `cp other run.trace` the mapping shows the other file's bytes, and after a cut zeros.
  if (header.header_checksum != block.identity_ || header.used != block.used_) return false;
  char* const start = reinterpret_cast<char*>(&header + 1);
  const uint32_t used = block.used_ + records.size();
  uint64_t checksum = 0;
  if (records.size() < 8 && (used | 7) < block.reserved_) {
    uint64_t word = 0;
    for (size_t i = records.size(); i-- > 0;) word = word << 8 | static_cast<uint8_t>(records[i]);
    checksum = block.checksum_.append(start, block.used_, word, records.size());
  } else {
    std::ranges::copy(records, start + block.used_);
    checksum = block.checksum_.value_for(start, used);
  }
  block.used_ = used;
  std::atomic_ref(header.checksum).store(checksum, std::memory_order_release);
  std::atomic_ref(header.used).store(used, std::memory_order_release);
  return true;
}

bool BlockFile::append(Block& block, std::string_view records, int64_t time_ns) {
  if (const size_t used = block.used_ + records.size(); used > block.reserved_) [[unlikely]] {
    if (used > block.capacity_ || !reserve(block, used)) return false;
  }
  const int64_t pause_ns = time_ns - std::exchange(block.appended_ns_, time_ns);
  if (pause_ns > kRearmAfterPauseNs || time_ns - block.armed_ns_ > kRearmEveryNs) {
    block.guard_.arm({SIGBUS});
    block.armed_ns_ = time_ns;
  }
  bool is_stored = false;
  if (block.guard_.is_blocked()) [[unlikely]] {
    (void)block.guard_.run([&] { is_stored = store(block, records); });
  } else {
    is_stored = store(block, records);
  }
  if (!is_stored) [[unlikely]]
    give_up();
  if (!block.is_shared_) [[unlikely]]
    write_through(block, records);
  return true;
}

// For a file system that has no shared mappings.
[[gnu::noinline]] void BlockFile::write_through(const Block& block, std::string_view records) {
  const std::lock_guard lock(process::mutex());
  check_intact();
  output_file_->file().write_at(block.offset_ + sizeof(BlockHeader) + block.used_ - records.size(),
                                records.data(), records.size());
  output_file_->file().write_at(block.offset_, block.header_,
                                offsetof(BlockHeader, header_checksum));
}

void BlockFile::close(Block& block, bool last) {
  if (!block.is_open()) return;
  Block closing = std::exchange(block, {});
  if (forks_ == process::forks) seal(closing, last);  // in a forked child it is the parent's
}

void BlockFile::seal(Block& block, bool last) {
  BlockHeader header;
  block.guard_.arm({SIGBUS});
  const bool survived = block.guard_.run([&] {
    header = *block.header_;
    header.checksum = XXH3_64bits(block.header_ + 1, block.used_);
  });
  const std::lock_guard lock(process::mutex());
  if (!survived || header.header_checksum != block.identity_) give_up();
  check_intact();
  header.state = BlockHeader::kSealed;
  write_block_header(output_file_->file(), block.offset_, header);
  slots_->give_back(block.space_.slot, block.space_.start + header.extent(), last);
  if (!last || keep_ == 0 || output_file_->writer().is(files::WriterInfo::kWorker)) return;
  update_limit(/*urgent=*/slots_->is_idle());
  slots_->shrink_to(limit_);
}

}  // namespace simple_trace::recording
