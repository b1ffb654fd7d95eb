#include "recording/write/recorder.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/clock.h"
#include "recording/files/heartbeat.h"

namespace simple_trace::recording {
namespace {

// The program waits for a device only if the statistics of this many tensors are pending.
constexpr size_t kMostPending = 16384;
// If the device does not answer, they are given up only at this many.
constexpr size_t kMostPendingWhileStuck = 8 * kMostPending;
constexpr size_t kMostStoragesInRecord = 256;
// Each may define a site, whose five names can take a sixth of a block.
constexpr size_t kMostChangesInRecord = 3;

// Calls `visit` with each part and its start. An empty list has one part.
template <class Item, class Visit>
void for_each_part(std::span<const Item> items, size_t most, const Visit& visit) {
  for (size_t first = 0; first < std::max<size_t>(1, items.size()); first += most)
    visit(first, items.subspan(first, std::min(most, items.size() - first)));
}

uint32_t detail_bits(Details details) {
  uint32_t bits = 0;
  for (int bit = 0; const bool* flag : detail_flags(details)) bits |= uint32_t{*flag} << bit++;
  return bits;
}

}  // namespace

Recorder::Recorder(std::shared_ptr<BlockFile> file, const ThreadId& thread, const Details& details,
                   std::vector<std::string> ignored_lines)
    : file_(std::move(file)),
      next_header_{.stream = file_->new_stream(),
                   .pid = thread.pid,
                   .tid = thread.tid,
                   .rank = thread.rank,
                   .details = detail_bits(details)},
      thread_(thread),
      encoder_(file_->slot_size(), details),
      ignored_lines_(std::move(ignored_lines)),
      has_stats_(details.stats.any()) {}

Recorder::~Recorder() {
  try {
    file_->close(block_, /*last=*/true);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): an open block is readable too
  }
}

void Recorder::note_call(const Call& call) {
  if (call.depth >= kMaxDepth) throw std::runtime_error("ops nest more than 1000 deep");
  now_ns_ = last_time_ns_ = call.time_ns;
  if (call.where.counting == Counting::Updates && !std::exchange(trains_, true))
    file_->note_training();
  if (!call.group.name.empty()) files::start_heartbeat(file_->output_file());
}

void Recorder::note_step_out(const Call& call) {
  now_ns_ = call.duration_ns != kUntimed ? call.time_ns + call.duration_ns : now_ns();
  if (call.op->is(Op::kTorchKernel)) BlockFile::note_no_pause(block_, now_ns_);
}

void Recorder::end_call() {
  open_calls_.pop_back();
  if (encoder_.take_overflow()) [[unlikely]]
    note_overflow();
}

[[gnu::flatten]] bool Recorder::call_into(Call& call, const Digest& arguments, bool is_described) {
  note_call(call);
  bool is_written = false;
  write([&] { is_written = encoder_.call_into(call, arguments, is_described); });
  if (!is_written) return false;
  open_calls_.emplace_back() = {&call, is_described ? nullptr : &call.arguments, &arguments,
                                encoder_.last_signature()};
  return true;
}

[[gnu::flatten]] bool Recorder::step_out(const Call& call, const Digest& results,
                                         bool is_described) {
  note_step_out(call);
  bool is_written = false;
  write([&] { is_written = encoder_.step_out(call, results, is_described); });
  if (is_written) end_call();
  return is_written;
}

void Recorder::call_into(const Call& call) {
  const auto lock = lock_if_flushable();
  note_call(call);
  if (has_stats_) write_stats(call.arguments, /*of_result=*/false);
  write([&] { encoder_.call_into(call); });
  open_calls_.push_back({&call});
}

void Recorder::step_out(const Call& call) {
  const auto lock = lock_if_flushable();
  note_step_out(call);
  if (call.arguments_reread) write_stats(call.arguments, /*of_result=*/false);
  if (has_stats_) write_stats(call.results, /*of_result=*/true);
  // Without times, a reader could meet these after another thread has used their numbers again.
  if (!call.freed.empty() && call.duration_ns != kUntimed) write_freed(call.freed);
  if (!call.memory.empty()) {
    for_each_part<MemoryChange>(
        call.memory, kMostChangesInRecord,
        [&](size_t /*first*/, auto some) { write([&] { encoder_.memory(some); }); });
  }
  write([&] { encoder_.step_out(call); });
  end_call();
  if (has_stats_) collect(stats::Wait::InOp);
}

[[gnu::noinline]] void Recorder::note_overflow() {
  Manifest news;
  if (file_->keep() != 0) {
    news.coverage.skip("an op had more tensors than fit in a block at this size of keep=");
  } else {
    news.coverage.lose(
        "an op had more tensors than fit in a block of the recording: check the program while it "
        "runs, with SIMPLE_TRACE=check");
  }
  file_->add_to_manifest(news);
}

void Recorder::note_exception(const ExceptionEvent& exception) {
  const auto lock = lock_if_flushable();
  now_ns_ = last_time_ns_ = exception.raising.time_ns;
  if (exception.raising.where.counting == Counting::Updates) file_->note_training();
  write([&] { encoder_.exception(exception); });
}

void Recorder::note_training_event(const TrainingEvent& event) {
  const auto lock = lock_if_flushable();
  if (block_.is_open()) write([&] { encoder_.training_event(event); });
}

bool Recorder::take_live_storages(std::span<const uint64_t> sorted_storages) {
  const auto lock = lock_if_flushable();
  now_ns_ = now_ns();
  if (!block_.is_open()) last_time_ns_ = now_ns_;
  for_each_part(sorted_storages, kMostStoragesInRecord, [&](size_t first, auto some) {
    write([&] {
      encoder_.live_storages(now_ns_, sorted_storages.size() - first - some.size(), some);
    });
  });
  return true;
}

void Recorder::flush() {
  auto lock = lock_if_flushable();
  if (!lock) return;
  // The device may be waiting for this recorder's own thread.
  const auto awaited = pending_;
  lock.unlock();
  for (const auto& late : awaited) late->wait(stats::Wait::AtEnd);
  lock.lock();
  now_ns_ = now_ns();
  collect(stats::Wait::AtEnd);
}

void Recorder::end_thread() {
  if (forks_ != process::forks) return;
  const auto lock = lock_if_flushable();
  has_lost_calls_ |= !open_calls_.empty();
  open_calls_.clear();  // a thread that exits inside an op has already destroyed them
  now_ns_ = now_ns();
  if (block_.is_open()) collect(stats::Wait::AtEnd);
}

bool Recorder::is_reusable() const {
  return !is_inherited() && block_.is_open() && !has_lost_calls_ && open_calls_.empty() &&
         pending_.empty() && !file_->output_file().is_abandoned();
}

bool Recorder::suits(const BlockFile& file, const ThreadId& thread, const Details& details,
                     const std::vector<std::string>& ignored_lines) const {
  return &file.output_file() == &file_->output_file() && file.keep() == file_->keep() &&
         !is_inherited() && thread.rank == next_header_.rank &&
         detail_bits(details) == next_header_.details && ignored_lines == ignored_lines_;
}

void Recorder::serve(const ThreadId& thread) {
  if (thread.tid == thread_.tid && thread.name == thread_.name) return;
  thread_ = thread;
  now_ns_ = now_ns();
  block_.change_thread();
  write([&] { encoder_.thread(thread); });
}

std::unique_lock<std::mutex> Recorder::lock_if_flushable() {
  return has_stats_ ? std::unique_lock(mutex_) : std::unique_lock<std::mutex>();
}

template <class Encode>
void Recorder::write(const Encode& encode) {
  // A second attempt has a new block, and a third a whole slot.
  for (int attempt = block_.is_open() ? 0 : 1; attempt < 3; ++attempt) {
    if (attempt > 0 && !start_block(/*whole_slot=*/attempt == 2)) continue;
    encode();
    if (file_->append(block_, encoder_.take(), now_ns_)) [[likely]]
      return;
  }
  throw std::runtime_error("the open ops do not fit in a block of the recording; raise keep");
}

[[gnu::noinline]] bool Recorder::start_block(bool whole_slot) {
  for (OpenCall& open : open_calls_) {
    if (Values* arguments = std::exchange(open.undescribed, nullptr))
      encoder_.describe(open.signature, *open.digest, *arguments);
  }
  file_->close(block_, /*last=*/false);
  next_header_.time_ns = last_time_ns_;
  block_ = file_->open(next_header_, whole_slot);
  ++next_header_.number;
  encoder_.start_block(last_time_ns_);
  encoder_.ignored_lines(ignored_lines_);
  if (thread_.tid != next_header_.tid || !thread_.name.empty()) encoder_.thread(thread_);
  for (const OpenCall& open : open_calls_) encoder_.resume(*open.call, open_calls_.size());
  return file_->append(block_, encoder_.take(), now_ns_);
}

void Recorder::write_stats(const Values& values, bool of_result) {
  for (size_t position = 0; position < values.size(); ++position) {
    if (values[position].kind != Value::Kind::Tensor) continue;
    const TensorInfo& tensor = values[position].tensor;
    if (tensor.late) {
      write([&] { encoder_.promise(of_result, position, tickets_); });
      pending_.push_back(tensor.late);
      ++tickets_;
    } else if (tensor.has_stats() || tensor.stats.unwritten || tensor.stats.touched ||
               tensor.stats.gap != stats::Gap::None) {
      write_rows(tensor.stats);
      write([&] { encoder_.stats(of_result, position, tensor.stats); });
    }
  }
}

void Recorder::write_freed(std::vector<uint64_t> storages) {
  std::ranges::sort(storages);
  for_each_part<uint64_t>(storages, kMostStoragesInRecord, [&](size_t /*first*/, auto some) {
    write([&] { encoder_.freed(some); });
  });
}

void Recorder::write_rows(const stats::TensorStats& stats) {
  if (!stats.rows) return;
  const size_t most = file_->slot_size() / 16 / sizeof(stats::RowSums);
  for_each_part<stats::RowSums>(*stats.rows, most, [&](size_t first, auto some) {
    write([&] { encoder_.rows(first, some); });
  });
}

void Recorder::collect(stats::Wait how) {
  const bool is_last_chance = how == stats::Wait::AtEnd;
  while (!pending_.empty()) {
    const PendingStats& oldest = *pending_.front();
    if (is_last_chance || pending_.size() > kMostPending) oldest.wait(how);
    if (!is_last_chance && pending_.size() <= kMostPendingWhileStuck && !oldest.ready()) return;
    const stats::TensorStats stats = oldest.get();
    write_rows(stats);
    write([&] { encoder_.delivery(tickets_ - pending_.size(), stats); });
    pending_.pop_front();
  }
}

}  // namespace simple_trace::recording
