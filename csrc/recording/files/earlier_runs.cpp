#include "recording/files/earlier_runs.h"

#include <algorithm>
#include <ranges>

#include "recording/files/ownership.h"
#include "recording/files/runs.h"

namespace simple_trace::files {
namespace {

namespace fs = std::filesystem;

bool says_who_wrote_it(const fs::path& path, InfoPlace place) {
  const auto writer = read_writer(path, place);
  return writer && writer->named(path);
}

// These files do not say how their runs ended. Any may hold a crash, so keep the oldest and the
// newest few.
void delete_surplus_of_unknown_runs(const fs::path& original, InfoPlace place) {
  std::vector<std::pair<int64_t, fs::path>> files;
  for (const FileNames::Found& found : FileNames(original).list()) {
    if (found.is_old && original_name(found.path) == original.filename() &&
        !says_who_wrote_it(found.path, place) && !OwnFile::is_locked(found.path) &&
        holds_only_a_trace(found.path, place)) {
      files.emplace_back(modified_ns(found.path), found.path);
    }
  }
  std::ranges::sort(files);
  std::error_code ignored;
  for (size_t i = 1; i + kEarlierRunsKept < files.size(); ++i) fs::remove(files[i].second, ignored);
}

// Sorts the runs so that those most worth keeping come first. `runs` must be oldest first.
std::vector<const ProgramRun*> by_worth(const std::vector<const ProgramRun*>& runs) {
  std::vector<const ProgramRun*> ranked;
  const auto add = [&](const ProgramRun* run) {
    if (std::ranges::find(ranked, run) == ranked.end()) ranked.push_back(run);
  };
  const auto newest_first = runs | std::views::reverse;
  add(runs.back());
  // The crash that began a crash loop is more informative than those that followed it.
  const auto began_a_loop = std::ranges::find_if(newest_first, [](const ProgramRun* run) {
    return run->failure() != nullptr && run->failure()->writer.is(WriterInfo::kAfterCleanRun);
  });
  if (began_a_loop != newest_first.end()) add(*began_a_loop);
  for (const bool failed : {true, false}) {
    for (const ProgramRun* run : newest_first) {
      if ((run->failure() != nullptr) == failed) add(run);
    }
  }
  return ranked;
}

void delete_run(const ProgramRun& run, InfoPlace place) {
  for (const WrittenFile* file : run.files()) {
    // A rank that is starting may have given the name to another file since it was read.
    const NameLock name_lock(file->path.parent_path() / original_name(file->path));
    const auto writer = name_lock ? read_writer(file->path, place) : std::nullopt;
    std::error_code ignored;
    if (writer && writer->checksum == file->writer.checksum &&
        holds_only_a_trace(file->path, place))
      fs::remove(file->path, ignored);
  }
}

}  // namespace

void set_aside(const fs::path& path, InfoPlace place) {
  const fs::path old = path.native() + ".old";
  const bool displaces = fs::exists(fs::symlink_status(old));
  if (displaces && !holds_only_a_trace(old, place))
    return fs::rename(path, dated_name(path, modified_ns(path)));
  const bool displaces_unknown = displaces && !says_who_wrote_it(old, place);
  if (displaces) fs::rename(old, dated_name(path, modified_ns(old)));
  fs::rename(path, old);
  if (displaces_unknown) delete_surplus_of_unknown_runs(path, place);
}

void delete_surplus_runs(const FileNames& names, const WriterInfo& caller) {
  // When many ranks start together, only the one that gets the lock cleans up.
  const NameLock name_lock(names.output().native() + ".runs", std::chrono::milliseconds(0));
  if (!name_lock) return;
  const InfoPlace place = info_place_for(names);
  std::vector<WrittenFile> files;
  for (const FileNames::Found& found : names.list()) {
    const auto writer = read_writer(found.path, place);
    if (writer && writer->named(found.path) &&
        writer->output == hash_of(names.output().filename().native())) {
      files.emplace_back(found.path, *writer);
    }
  }
  // Add the caller as a living member, so that its run does not count as ended even if all the
  // ranks that started before it have exited.
  WrittenFile& own = files.emplace_back(fs::path(), caller);
  std::tie(own.liveness, own.last_alive_ns) = std::pair(Liveness::Alive, INT64_MAX);
  const std::vector<ProgramRun> runs = sort_into_runs(std::move(files));
  std::vector<const ProgramRun*> ended;
  for (const ProgramRun& run : runs) {
    const auto is_gone = [](const WrittenFile* file) { return file->liveness == Liveness::Gone; };
    if (std::ranges::all_of(run.files(), is_gone)) ended.push_back(&run);
  }
  if (ended.size() <= kEarlierRunsKept) return;
  std::vector<const ProgramRun*> ranked = by_worth(ended);
  const auto first_failed =
      std::ranges::find_if(ended, [](const ProgramRun* run) { return run->failure() != nullptr; });
  if (first_failed != ended.end()) std::erase(ranked, *first_failed);
  for (const ProgramRun* run : ranked | std::views::drop(kEarlierRunsKept)) delete_run(*run, place);
}

}  // namespace simple_trace::files
