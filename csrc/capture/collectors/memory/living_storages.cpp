#include "capture/collectors/memory/living_storages.h"

#include <c10/util/flat_hash_map.h>

#include <mutex>

#include "capture/collectors/memory/scratch_memory.h"
#include "capture/describe/tensor_memory.h"
#include "capture/storages/storage_map.h"
#include "session/hooks.h"

namespace simple_trace::capture {
namespace {

// Use it under process::mutex().
class LivingStorages {
 public:
  static LivingStorages& of(Session& session) {
    std::shared_ptr<void>& kept = session.memory_account->living_storages;
    // A forked child has a recording of its own, which must hear of every storage again.
    if (!kept || static_cast<LivingStorages*>(kept.get())->forks_ != process::forks) [[unlikely]]
      kept = process::leaked_by_children(std::make_unique<LivingStorages>());
    return *static_cast<LivingStorages*>(kept.get());
  }

  void note_use(const at::Tensor& tensor, const TensorInfo& info, MemoryChange::Kind kind,
                Call& call) {
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    const bool owns_memory = info.storage != 0 || (storage && tensor.is_quantized());
    if (!owns_memory || storage.device_type() == c10::kMeta) return;
    const auto [known, is_new] = map_.find_or_add(storage);
    if (!is_new) return note_size(*storage.unsafeGetStorageImpl(), *known, call);
    const MemoryChange& made =
        *known = {.kind = kind,
                  .serial = ++last_serial_,
                  .bytes = storage_bytes(*storage.unsafeGetStorageImpl()),
                  .device = info.device,
                  .site = call.where.site,
                  .is_borrowed = storage.device_type() == c10::kCPU && !is_torchs_memory(storage)};
    call.memory.push_back(made);
    if (!made.is_borrowed) totals_[made.device.id()].unchecked += made.bytes;
  }

  // Scratch memory counts as a storage that lasts until the next call ends.
  void end_call(Call& call, const Session& session, const AllocatorReport& report) {
    if (scratch_serial_ != 0)
      call.memory.push_back({MemoryChange::Kind::Freed, std::exchange(scratch_serial_, 0)});
    const bool has_scratch = !call.raised && report.scratch > 0 &&
                             report.scratch * kSharesOfPeak > totals_[report.device.id()].checked;
    if (has_scratch) totals_[report.device.id()].scratch = report.scratch;
    look_for_frees(call, session.needs.peaks, report, has_scratch);
    if (has_scratch) {
      totals_[report.device.id()].scratch = 0;
      call.memory.push_back({MemoryChange::Kind::Made, scratch_serial_ = ++last_serial_,
                             report.scratch, report.device, call.where.site});
    }
    if (!session.options.keep.empty() &&
        ++calls_since_restating_ >
            kCallsPerRestatedEntry * map_.size() + kFewestCallsBetweenRestating)
      restate(call);
  }

 private:
  // How many storages may be checked for each call.
  static constexpr size_t kCredit = 8;
  static constexpr size_t kCreditForPeaks = 64;
  static constexpr size_t kCreditForLevels = 16;
  static constexpr size_t kCreditOfStep = 128;
  static constexpr size_t kNewest = 512;  // how many a sweep may always check
  // Unnoticed frees make a total too high by at most one of this many parts.
  static constexpr int64_t kSharesOfPeak = 100;
  static constexpr size_t kCallsPerRestatedEntry = 2;
  static constexpr size_t kFewestCallsBetweenRestating = 256;

  using Map = StorageMap<MemoryChange>;  // how each was made, with its present size

  struct Levels {
    size_t credit = 0;
    size_t calls = 0;  // that had ended when it was last raised
  };
  struct Total {
    int64_t checked = 0;    // at the last sweep
    int64_t unchecked = 0;  // made since then
    // What the allocator counts beyond those: workspaces, rounding, and unused tensors.
    MemoryChange unseen{.kind = MemoryChange::Kind::Found};
    int64_t scratch = 0;  // of the call that is ending
    int64_t peak = 0;     // the highest that a sweep of all has confirmed

    [[nodiscard]] int64_t bytes() const { return checked + unchecked + unseen.bytes + scratch; }
    [[nodiscard]] bool exceeds(int64_t level) const {
      return (bytes() - level) * kSharesOfPeak > level;
    }
    [[nodiscard]] bool exceeds_peak() const { return exceeds(peak); }
    [[nodiscard]] bool may_hide_peak() const {
      return unchecked * kSharesOfPeak > checked || exceeds_peak();
    }
  };

  [[nodiscard]] bool any_total(bool (Total::*test)() const) const {
    return std::ranges::any_of(totals_, [&](const auto& total) { return (total.second.*test)(); });
  }

  // FSDP frees and refills a storage by resizing it, with no op.
  void note_size(const c10::StorageImpl& storage, MemoryChange& made, Call& call) {
    const int64_t bytes = storage_bytes(storage);
    if (bytes == made.bytes) [[likely]]
      return;
    if (!made.is_borrowed) {
      Total& total = totals_[made.device.id()];
      total.checked -= made.bytes;
      total.unchecked += bytes;
    }
    made.bytes = bytes;
    call.memory.push_back({MemoryChange::Kind::Resized, made.serial, bytes});
  }

  // The rule for leaks compares the levels at the start of each step or backward pass. Returns
  // whether this is such a moment, and the calls since the last one have earned a sweep of all.
  bool gives_levels(Call& call) {
    ++calls_;
    const bool is_new_step = std::exchange(step_, call.where.step) != call.where.step;
    if (!is_new_step && !call.op->has(Fact::StartsBackward)) return false;
    // The rule goes by only one of the two, so neither may use up the other's credit.
    Levels& levels = is_new_step ? at_steps_ : at_backward_passes_;
    levels.credit +=
        kCreditOfStep + kCreditForLevels * (calls_ - std::exchange(levels.calls, calls_));
    if (levels.credit < map_.size()) {
      call.memory.push_back({MemoryChange::Kind::Freed, MemoryChange::kFreesAreLate});
      return false;
    }
    levels.credit = 0;
    return true;
  }

  void look_for_frees(Call& call, bool finds_peaks, const AllocatorReport& report,
                      bool has_scratch) {
    map_.earn(finds_peaks ? kCreditForPeaks : kCredit);
    const bool sweeps_all =
        gives_levels(call) || map_.is_sweep_due() || (call.raised && call.ran_out_of_memory());
    const int64_t counted = report.total ? totals_[report.device.id()].bytes() : 0;
    const bool disagrees = std::abs(report.total.value_or(0) - counted) * kSharesOfPeak > counted;
    if (!sweeps_all && !has_scratch && !disagrees && !call.raised &&
        !(finds_peaks && any_total(&Total::may_hide_peak))) {
      return;
    }
    // What has been freed is nearly always among the newest, so go further only while there is
    // doubt.
    const auto seems_too_high = [&] {
      return (finds_peaks && any_total(&Total::exceeds_peak)) ||
             (report.total && totals_[report.device.id()].exceeds(*report.total + report.scratch));
    };
    size_t count = sweeps_all ? map_.size() : kNewest;
    while (!sweep_newest(count, call) && seems_too_high()) count *= 4;
    if (report.total) note_unseen(call, report.device, *report.total);
  }

  // Returns whether that was all of them.
  bool sweep_newest(size_t count, Call& call) {
    const auto note_free = [&](const Map::Entry& entry) {
      const MemoryChange& made = entry.state;
      call.memory.push_back({MemoryChange::Kind::Freed, made.serial});
      if (!made.is_borrowed) totals_[made.device.id()].checked -= made.bytes;
    };
    const bool was_all = map_.sweep_newest(count, note_free, [&](Map::Entry& entry) {
      note_size(*entry.address(), entry.state, call);
    });
    for (auto& [device, total] : totals_) {
      total.checked += std::exchange(total.unchecked, 0);
      if (was_all) total.peak = std::max(total.peak, total.bytes());
    }
    return was_all;
  }

  void note_unseen(Call& call, Symbol device, int64_t allocated) {
    Total& total = totals_[device.id()];
    MemoryChange& unseen = total.unseen;
    const int64_t bytes = std::max<int64_t>(0, allocated - total.checked);
    if (std::exchange(unseen.bytes, bytes) == bytes) return;
    if (unseen.serial != 0)
      return call.memory.push_back({MemoryChange::Kind::Resized, unseen.serial, bytes});
    std::tie(unseen.serial, unseen.device) = std::pair(++last_serial_, device);
    call.memory.push_back(unseen);
  }

  // `keep` drops the records in which old storages were made.
  void restate(Call& call) {
    calls_since_restating_ = 0;
    for (auto& [device, total] : totals_) {
      total.peak = 0;
      if (total.unseen.serial != 0) call.memory.emplace_back(total.unseen).is_restated = true;
    }
    for (const Map::Entry& entry : map_.entries())
      call.memory.emplace_back(entry.state).is_restated = true;
  }

  Map map_;
  ska::flat_hash_map<uint32_t, Total> totals_;  // by device
  uint64_t last_serial_ = 0;
  uint64_t scratch_serial_ = 0;
  size_t calls_ = 0;
  Levels at_steps_;
  Levels at_backward_passes_;
  size_t calls_since_restating_ = 0;
  int64_t step_ = -1;
  uint32_t forks_ = process::forks;
};

bool counts_scratch(const RunningCall& running) {
  return running.sink->session().needs.details.scratch && running.call.op->is(Op::kTorchKernel) &&
         !running.inside_kernel;
}

}  // namespace

void follow_arguments(RunningCall& running, std::span<const DescribedTensor> arguments) {
  using enum MemoryChange::Kind;
  Call& call = running.call;
  if (counts_scratch(running)) begin_counting_scratch(running);
  // Whatever these use, a nested or a later op uses too.
  if (call.op->is(Op::kDelegates) || running.inside_kernel || arguments.empty()) return;
  const std::lock_guard lock(process::mutex());
  LivingStorages& living = LivingStorages::of(running.sink->session());
  for (const auto& [tensor, position] : arguments) {
    const TensorInfo& info = call.arguments[position].tensor;
    // Compiled code allocates its buffers with no op.
    living.note_use(*tensor, info, info.written && call.op->is(Op::kCompiled) ? Made : Found, call);
  }
}

void follow_results(RunningCall& running, std::span<const DescribedTensor> results) {
  Call& call = running.call;
  const auto report = counts_scratch(running) ? end_counting_scratch(running) : AllocatorReport{};
  if (!running.wanted) return;
  const std::lock_guard lock(process::mutex());
  LivingStorages& living = LivingStorages::of(running.sink->session());
  const bool passes_on =
      call.op->is(Op::kView) && !call.op->is(Op::kBringsData) && !running.inside_kernel;
  for (const auto& [tensor, position] : results) {
    using enum MemoryChange::Kind;
    const TensorInfo& info = call.results[position].tensor;
    // torch.load gives a tensor its new storage with set_().
    const bool is_old =
        passes_on && (!info.written || (!call.arguments.empty() &&
                                        call.arguments[0].tensor.storage == info.storage));
    living.note_use(*tensor, info, is_old ? Found : Made, call);
  }
  living.end_call(call, running.sink->session(), report);
}

}  // namespace simple_trace::capture
