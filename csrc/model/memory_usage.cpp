#include "model/memory_usage.h"

#include <algorithm>

namespace simple_trace::model {
namespace {

constexpr size_t kMostEarlyChanges = 1024;
constexpr size_t kMostNewest = 1024;
// Keeps the sums of a damaged recording from overflowing.
constexpr int64_t kMostBytesAlive = int64_t{1} << 60;

// `keep` may cut off the start of a restatement, so that some old storages are heard of only in the
// next. They were part of every level so far, and are no growth.
void count_as_old(MemoryUsage::Line& line, int64_t bytes) {
  for (int64_t* level : {&line.growth.first_bytes, &line.growth.first_old_bytes, &line.highest,
                         &line.after_last_iteration, &line.old_bytes_after_last_iteration})
    *level += bytes;
  ++line.growth.first_storages;
  ++line.storages_after_last_iteration;
}

}  // namespace

bool MemoryUsage::add(const Call& call) {
  for (const MemoryChange& change : call.memory) apply(change, call);
  if (!call.memory.empty()) {
    lacks_storages_ &= !call.memory.back().is_restated;
    for (auto& [name, device] : devices_) {
      if (device.bytes <= device.peak || lacks_storages_) continue;
      std::tie(device.peak, device.borrowed_at_peak) = std::pair(device.bytes, device.borrowed);
      ++device.peaks;
    }
  }
  // A library's thread has no line, and runs at any moment.
  const bool is_programs = call.where.phase != Phase::Forward || call.where.site->is_programs() ||
                           call.thread.tid == call.thread.pid;
  if (call.depth > 0 || !is_programs) return false;
  const Iterations::Sign sign = turns_.end(call);
  // Without all the frees, the levels would seem to rise.
  const bool has_levels = !std::exchange(frees_are_late_, false);
  const bool ends_iteration = sign != Iterations::Sign::None && !lacks_storages_ && has_levels;
  if (sign != Iterations::Sign::None && !has_levels) ++iterations_without_levels_;
  if (ends_iteration) {
    // What this call has made belongs to the next iteration.
    shift_newest(-1);
    end_iteration(sign);
    shift_newest(1);
  }
  newest_.clear();
  return ends_iteration;
}

void MemoryUsage::shift_newest(int direction) {
  for (const uint64_t serial : newest_) {
    const auto found = storages_.find(serial);
    if (found == storages_.end()) continue;
    auto& [account, bytes, made_in] = found->second;
    account->line->bytes += direction * bytes;
    account->line->new_bytes += direction * bytes;
    account->line->storages += direction;
    made_in = turn_;
  }
}

void MemoryUsage::apply(const MemoryChange& change, const Call& call) {
  using enum MemoryChange::Kind;
  const auto known = storages_.find(change.serial);
  if (change.kind == Freed && change.serial == MemoryChange::kFreesAreLate) {
    frees_are_late_ = true;
  } else if (change.kind == Made || change.kind == Found) {
    if (known != storages_.end()) return;
    Account& account = account_for(change);
    if (account.device->bytes + account.device->borrowed > kMostBytesAlive) return;
    book(storages_[change.serial] = {&account, change.bytes, change.is_restated ? 0 : turn_},
         change.bytes, 1);
    if (change.is_restated) count_as_old(*account.line, change.bytes);
    if (!change.is_restated && newest_.size() < kMostNewest) newest_.push_back(change.serial);
    // A line's gradients are made last, but are seldom what is kept.
    if (Call& latest = account.line->latest;
        latest.op == nullptr ||
        (!change.is_restated && (!is_backward(call) || is_backward(latest)))) {
      latest.take_head_of(call);
      latest.where.site = change.site;
    }
    if (const auto early =
            early_.empty() ? decltype(early_)::node_type() : early_.extract(change.serial))
      apply(early.mapped(), call);
  } else if (known == storages_.end()) {
    if (early_.size() == kMostEarlyChanges) early_.erase(early_.begin());
    early_[change.serial] = change;
  } else if (auto& [account, bytes, made_in] = known->second; change.kind == Freed) {
    book(known->second, -bytes, -1);
    storages_.erase(known);
  } else if (account->device->bytes + account->device->borrowed <= kMostBytesAlive) {
    book(known->second, change.bytes - bytes, 0);
    bytes = change.bytes;
  }
}

MemoryUsage::Account& MemoryUsage::account_for(const MemoryChange& change) {
  // Once the loop is going iteration, what is found has only just come, as a batch from a worker
  // has.
  const Site& site = *change.site;
  const bool was_there = change.kind == MemoryChange::Kind::Found &&
                         (sign_ == Iterations::Sign::None || iterations_ < 2 || site.id == 0);
  const uint64_t key = (uint64_t{site.id} << 32) | (uint64_t{change.device.id()} << 2) |
                       (was_there ? 2 : 0) | (change.is_borrowed ? 1 : 0);
  if (const auto known = accounts_.find(key); known != accounts_.end()) return known->second;
  Device& device = devices_.try_emplace(change.device.text(), Device{change.device}).first->second;
  const std::tuple place(change.device.id(), site.file.id(), site.line, site.caller_file.id(),
                         site.caller_line);
  Line& line = lines_
                   .try_emplace(place, Line{.device = change.device,
                                            .growth = {.first_iteration = iterations_,
                                                       .last_iteration = iterations_}})
                   .first->second;
  return accounts_[key] = {.device = &device,
                           .line = &line,
                           .site = &site,
                           .was_there = was_there,
                           .is_borrowed = change.is_borrowed,
                           .saved_for_peak = device.peaks};
}

void MemoryUsage::book(const Storage& storage, int64_t bytes, int storages) const {
  Account& account = *storage.account;
  Device& device = *account.device;
  if (std::exchange(account.saved_for_peak, device.peaks) != device.peaks)
    account.at_peak = account.bytes;
  account.bytes += bytes;
  (account.is_borrowed ? device.borrowed : device.bytes) += bytes;
  account.line->bytes += bytes;
  account.line->storages += storages;
  if (storage.made_in == turn_) account.line->new_bytes += bytes;
}

void MemoryUsage::end_iteration(Iterations::Sign sign) {
  // Another sign ends iterations at another point of the loop, so the old levels no longer compare.
  const bool starts_again = std::exchange(sign_, sign) != sign;
  const int64_t span = 1 + std::exchange(iterations_without_levels_, 0);
  iterations_ = starts_again ? 0 : iterations_ + span;
  ++turn_;
  for (auto& [place, line] : lines_) {
    Line::Growth& growth = line.growth;
    // Batches of varying size make the total go up and down, though what is kept only rises.
    const int64_t old_bytes = line.bytes - std::exchange(line.new_bytes, 0);
    const bool keeps_more =
        old_bytes >= std::exchange(line.old_bytes_after_last_iteration, old_bytes) &&
        old_bytes > growth.first_old_bytes;
    if (starts_again) line.highest = line.bytes;
    if (line.bytes > line.highest) {
      if (growth.rises == 0) growth.first_iteration = growth.last_iteration = iterations_ - span;
      growth.rises +=
          std::clamp<int64_t>(line.storages - line.storages_after_last_iteration, 1, span);
      growth.longest_pause = std::max(growth.longest_pause, iterations_ - growth.last_iteration);
      growth.last_iteration = iterations_;
      line.highest = line.bytes;
    } else if (starts_again || (line.bytes != line.after_last_iteration && !keeps_more)) {
      growth = {
          .first_bytes = line.bytes, .first_storages = line.storages, .first_old_bytes = old_bytes};
    }
    line.after_last_iteration = line.bytes;
    line.storages_after_last_iteration = line.storages;
  }
}

std::vector<MemoryUsage::Share> MemoryUsage::shares(Symbol device, bool at_peak) const {
  std::vector<Share> shares;
  for (const auto& [key, account] : accounts_) {
    if (account.device->name != device || account.is_borrowed) continue;
    const bool has_changed = at_peak && account.saved_for_peak == account.device->peaks;
    const int64_t bytes = has_changed ? account.at_peak : account.bytes;
    if (bytes > 0) shares.push_back({account.site, account.was_there, bytes});
  }
  std::ranges::sort(shares, {}, [](const Share& share) {
    return std::tuple(-share.bytes, share.site->id, share.was_there);
  });
  return shares;
}

std::vector<const MemoryUsage::Line*> MemoryUsage::growing(int64_t fewest_rises) const {
  std::vector<const Line*> lines;
  for (const auto& [place, line] : lines_) {
    const Line::Growth& growth = line.growth;
    if (growth.rises >= fewest_rises && iterations_ - growth.last_iteration < growth.longest_pause)
      lines.push_back(&line);
  }
  std::ranges::stable_sort(lines, std::greater(), &Line::bytes_per_iteration);
  return lines;
}

}  // namespace simple_trace::model
