#include "recording/files/workers.h"

#include <algorithm>
#include <span>

#include "base/coverage.h"
#include "recording/files/earlier_runs.h"

namespace simple_trace::files {
namespace {

uint64_t bytes_in(const std::filesystem::path& path) {
  return identity_and_size_of(path).second;
}

uint64_t bytes_in(const std::vector<WrittenFile>& files) {
  uint64_t bytes = 0;
  for (const WrittenFile& file : files) bytes += bytes_in(file.path);
  return bytes;
}

}  // namespace

Workers::Workers(const FileNames& names, uint64_t parent, int rank,
                 const std::filesystem::path& except) {
  for (const FileNames::Found& found : names.list()) {
    // The rank is in the name, so that a large job's ranks need not open each other's files.
    if (found.is_old || found.path == except ||
        (found.rank != rank && found.rank != process::kNoRank)) {
      continue;
    }
    const auto writer = read_writer(found.path, info_place_for(names));
    if (!writer || !writer->named(found.path)) continue;
    if (writer->id == parent) parents_bytes_ += bytes_in(found.path);
    if (writer->parent != parent || !writer->is(WriterInfo::kWorker)) continue;
    WrittenFile file(found.path, *writer);
    (file.liveness == Liveness::Gone ? finished_ : running_).push_back(std::move(file));
  }
  std::ranges::sort(finished_, {}, [](const WrittenFile& file) {
    return std::pair(file.failed(), file.writer.began_ns);
  });
  expendable_ = finished_.size();
  const auto first_failed = std::ranges::find_if(finished_, &WrittenFile::failed);
  if (first_failed == finished_.end()) return;
  std::rotate(first_failed, first_failed + 1, finished_.end());
  --expendable_;
}

bool Workers::take_over_one(const std::filesystem::path& path) const {
  if (finished_.size() < kMostFinished) return false;
  // Of two workers that want the same file, only one can rename it.
  return std::ranges::any_of(std::span(finished_).first(expendable_), [&](const WrittenFile& file) {
    std::error_code taken;
    std::filesystem::rename(file.path, path, taken);
    return !taken;
  });
}

uint64_t Workers::make_room(uint64_t keep) const {
  // The workers get half of `keep`, in equal shares. There is one share for each running worker,
  // one for the caller, and one for all the finished workers together.
  const uint64_t share = keep / 2 / (running_.size() + 2);
  const uint64_t for_workers = std::min(keep / 2, keep - std::min(keep, parents_bytes_));
  uint64_t taken = share;
  for (const WrittenFile& file : running_) taken += std::max(share, bytes_in(file.path));
  uint64_t finished = bytes_in(finished_);
  for (const WrittenFile& file : std::span(finished_).first(expendable_)) {
    if (taken + finished <= for_workers) break;
    finished -= std::min(finished, bytes_in(file.path));
    std::error_code taken_over;
    std::filesystem::remove(file.path, taken_over);
    skip_in_process(Coverage::kAllRules, "keep= dropped the recordings of earlier workers");
  }
  return std::min(share, for_workers - std::min(for_workers, bytes_in(running_) + finished));
}

}  // namespace simple_trace::files
