#include "recording/read/job.h"

#include <spdlog/fmt/chrono.h>
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/escaping.h"
#include "base/text.h"
#include "event/rank_list.h"
#include "recording/files/names.h"
#include "recording/files/ownership.h"
#include "recording/files/runs.h"
#include "recording/files/start_marker.h"
#include "recording/read/block_index.h"

namespace simple_trace::recording {
namespace {

namespace fs = std::filesystem;
using files::WriterInfo;
using files::WrittenFile;

constexpr size_t kMostRunsNamed = 10;
constexpr size_t kMostFilesNamed = 5;
constexpr int kMostRanks = 1 << 20;

// Format 1 and a damaged header do not say who wrote a file, but its blocks tell most of it. Throws
// Refusal.
WrittenFile with_writer(const fs::path& path) {
  if (const auto writer = BlockIndex(path, BlockIndex::kOnlyHeader).writer) return {path, *writer};
  const BlockIndex index(path);
  WriterInfo writer{.id = files::hash_of(path.native()),
                    .name = files::hash_of(path.filename().native()),
                    .began_ns = files::modified_ns(path),
                    .state = WriterInfo::State::SwitchedOff};
  for (const Stream& stream : index.streams) {
    writer.began_ns = std::min(writer.began_ns, stream.blocks.front().time_ns);
    std::tie(writer.pid, writer.rank) = std::tie(stream.thread.pid, stream.thread.rank);
    // Exiting seals the main thread's last block.
    if (!index.has_damaged_header && stream.thread.tid == stream.thread.pid &&
        stream.has_open_block)
      writer.state = WriterInfo::State::Tracing;
  }
  if (fs::path(files::original_name(path)).stem().extension() == fmt::format(".{}", writer.pid))
    writer.flags = WriterInfo::kWorker;
  WrittenFile file(path, writer);
  file.liveness = files::liveness_of(path, std::nullopt);
  return file;
}

// Format 1 names no parents, so a worker is given to the latest earlier process of its rank.
void find_parents_in_format_1(std::vector<WrittenFile>& found) {
  std::ranges::stable_sort(found, {}, [](const WrittenFile& file) { return file.writer.began_ns; });
  std::map<int, uint64_t> latest;
  for (WrittenFile& file : found) {
    WriterInfo& writer = file.writer;
    if (!writer.is(WriterInfo::kWorker)) {
      latest[writer.rank] = writer.id;
    } else if (writer.parent == 0) {
      writer.parent = latest.try_emplace(writer.rank, 1).first->second;
    }
  }
}

// A start marker or an unreadable file, which may be all that is left of a run.
struct StrayFile {
  fs::path path;
  std::string loss;
};

StrayFile stray_start_marker(const fs::path& marker) {
  return {marker,
          fmt::format("a later run has recorded no op, because it failed or hangs before its "
                      "first or could not be traced, so this is about the run before it: run it "
                      "again, or delete {}",
                      quote(marker.native()))};
}

// Ranks and workers write beside the file that a link leads to.
void add_files_behind(const fs::path& link, std::set<fs::path>& paths) {
  const fs::path target = files::behind_links(link);
  for (const files::FileNames::Found& file : files::FileNames(target).list())
    paths.insert(file.path.lexically_normal());
}

void add_recordings_in(const fs::path& folder, std::vector<WrittenFile>& found,
                       std::vector<StrayFile>& strays, Job& job) {
  const size_t before = found.size();
  std::ranges::transform(files::start_markers_in(folder), std::back_inserter(strays),
                         stray_start_marker);
  std::error_code error;
  std::set<fs::path> paths;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    std::error_code vanished;
    if (!files::names_a_recording(files::original_name(entry))) continue;
    if (entry.is_symlink(vanished)) {
      add_files_behind(entry, paths);
      strays.push_back(stray_start_marker(files::start_marker(files::behind_links(entry))));
    } else if (entry.is_regular_file(vanished)) {
      paths.insert(entry.path().lexically_normal());
    }
  }
  if (error) throw Refusal(quote(folder.native()) + " cannot be read: " + error.message());
  size_t refused = 0;
  for (const fs::path& path : paths) {
    try {
      found.push_back(with_writer(path));
    } catch (const Refusal& refusal) {
      strays.push_back({path, fmt::format("{} may belong to this run or a later one, but cannot "
                                          "be read: fetch another copy, or move it away",
                                          quote(path.native()))});
      if (++refused <= kMostFilesNamed)
        job.notes.push_back(fmt::format("a file was passed over: {}", refusal.what()));
    }
  }
  if (found.size() > before) {
    if (refused > kMostFilesNamed)
      job.notes.push_back(fmt::format("so were {} more", refused - kMostFilesNamed));
    return;
  }
  const bool is_packed = std::ranges::any_of(
      fs::directory_iterator(folder, error),
      [](const fs::path& path) { return files::names_a_recording(path.stem().native()); });
  throw Refusal(quote(folder.native()) + " holds no recording: " +
                (!job.notes.empty() ? job.notes.back()
                 : is_packed        ? "unpack the compressed ones in it, as with gunzip"
                                    : "make one with SIMPLE_TRACE=output=run.trace"));
}

// Of a recording and its copies, such as nan-run.trace, only the original is read.
void drop_copies(std::vector<WrittenFile>& found) {
  std::ranges::stable_partition(
      found, [](const WrittenFile& file) { return file.writer.named(file.path); });
  std::set<std::pair<uint64_t, int64_t>> seen;
  std::erase_if(found, [&](const WrittenFile& file) {
    return !seen.emplace(file.writer.id, file.writer.began_ns).second;
  });
}

// "crashed or was killed: 'run.trace.old', begun ...", or nothing for a run that ended well.
std::string bad_end_of(const files::ProgramRun& run) {
  const WrittenFile* file = run.failure() != nullptr ? run.failure() : run.unfinished();
  // A pool kills its workers when it is done, and its parent may have run no op.
  if (file == nullptr || (file->writer.is(WriterInfo::kWorker) &&
                          ProcessExit::of(*file).kind == ProcessExit::Kind::Killed))
    return {};
  const WriterInfo& writer = file->writer;
  const std::string exit =
      writer.state == WriterInfo::State::Exited
          ? fmt::format("exited with status {}", writer.status)
      : file->liveness == files::Liveness::Alive ? "is still running, or hangs"
      : !writer.named(file->path) ? "had not ended when this file was copied or renamed"
      : file->liveness == files::Liveness::Gone ? "crashed, or hung and was killed"
                                                : "has not ended on " + quote(writer.host_name()) +
                                                      ", so it crashed, hangs or still runs";
  const size_t others = run.files().size() - 1;
  return fmt::format(
      "{}: {}{}, begun {:%Y-%m-%d %H:%M:%S} UTC", exit, quote(file->path.native()),
      others > 0 ? fmt::format(" and {} more", others) : "",
      fmt::gmtime(std::time_t{std::clamp<int64_t>(run.began_ns, 0, INT64_MAX) / 1'000'000'000}));
}

std::vector<int> ranks_missing_from(const std::vector<files::ProgramRun>& runs) {
  std::set<int> present;
  int ranks = 0;
  for (const files::ProgramRun& run : runs) {
    for (const WrittenFile& file : run.mains) present.insert(file.writer.rank);
    // A launcher's own variables may describe another job than its ranks'.
    for (const WrittenFile& file : run.mains.empty() ? run.helpers : run.mains)
      ranks = std::max({ranks, file.writer.ranks, file.writer.rank});
  }
  std::vector<int> missing;
  for (int rank = 0; rank < std::min(ranks, kMostRanks); ++rank) {
    if (!present.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

void add_member(Job& job, const WrittenFile& file, bool is_helper) {
  job.members.push_back({file.path, file.writer.rank, is_helper, ProcessExit::of(file)});
  job.members.back().exit.is_helper |= is_helper;
}

void add_members(Job& job, const files::ProgramRun& run) {
  for (const WrittenFile& file : run.mains) add_member(job, file, /*is_helper=*/false);
  for (const WrittenFile& file : run.helpers) add_member(job, file, /*is_helper=*/true);
}

void note_runs(const std::vector<files::ProgramRun>& runs, Job& job) {
  if (const std::string trouble = bad_end_of(runs.back()); !trouble.empty()) {
    job.notes.push_back("this run " + trouble);
  } else if (runs.size() > 1) {
    job.notes.push_back(fmt::format("this is the newest of {} runs, that of {}", runs.size(),
                                    quote(runs.back().files().front()->path.native())));
  }
  size_t troubled = 0;
  for (const files::ProgramRun& run : std::span(runs).first(runs.size() - 1)) {
    const std::string trouble = bad_end_of(run);
    if (trouble.empty() || ++troubled > kMostRunsNamed) continue;
    job.notes.push_back("an earlier run " + trouble);
    Job earlier{.from_folder = true, .missing_ranks = ranks_missing_from({run})};
    add_members(earlier, run);
    job.troubled.push_back(std::move(earlier));
  }
  if (troubled > kMostRunsNamed)
    job.notes.push_back(fmt::format("so did {} more", troubled - kMostRunsNamed));
}

void note_strays(std::span<const StrayFile> strays, int64_t began_ns, Job& job) {
  for (const auto& [path, loss] : strays) {
    if (files::modified_ns(path) >= began_ns) job.of_files.lose(loss);
  }
}

bool is_set_aside(const WrittenFile& file) {
  return files::original_name(file.path) != file.path.filename();
}

std::string missing_text(std::span<const int> ranks) {
  return ranks.size() == 1
             ? fmt::format("the recording of rank {} is missing", ranks[0])
             : fmt::format("the recordings of ranks {} are missing", ranges_text(ranks));
}

}  // namespace

Job Job::at(std::span<const std::string> paths) {
  Job job;
  std::vector<WrittenFile> given;
  std::vector<WrittenFile> in_folders;
  std::vector<StrayFile> strays;
  for (const std::string& typed : paths) {
    const fs::path path = with_home(typed);
    std::error_code unreadable;
    if (fs::is_directory(path, unreadable)) {
      add_recordings_in(path, in_folders, strays, job);
    } else {
      const WrittenFile& file = given.emplace_back(with_writer(files::behind_links(path)));
      add_member(job, file, /*is_helper=*/false);
      // Whoever names an earlier run's file, or a copy, means that run.
      if (file.writer.named(file.path) && !is_set_aside(file)) {
        const fs::path marker = files::start_marker(file.path.parent_path(), file.writer.output);
        note_strays({{stray_start_marker(marker)}}, file.writer.began_ns, job);
      }
    }
  }
  std::vector<files::ProgramRun> read = sort_into_runs(std::move(given));
  const auto is_ranked = [](const files::ProgramRun& run) {
    return !run.mains.empty() && run.mains.front().writer.ranks > 1;
  };
  if (std::ranges::count_if(read, is_ranked) > 1)
    job.notes.emplace_back(
        "these recordings are of different runs; a folder gives the newest alone");

  job.from_folder = !in_folders.empty();
  if (job.from_folder) {
    drop_copies(in_folders);
    find_parents_in_format_1(in_folders);
    const std::vector<files::ProgramRun> runs = sort_into_runs(std::move(in_folders));
    note_runs(runs, job);
    note_strays(strays, runs.back().began_ns, job);
    if (is_set_aside(*runs.back().files().front())) {
      job.of_files.lose(
          "the newest run has left no recording, so this is about an earlier one: run it again, or "
          "name the files to read");
    }
    add_members(job, read.emplace_back(runs.back()));
  }
  job.missing_ranks = ranks_missing_from(read);
  for (std::string& note : job.notes) note = escaped(note);
  return job;
}

void Job::add_workers() {
  if (from_folder) return;
  std::set<uint64_t> named;
  std::set<fs::path> folders;
  for (const Member& member : members) {
    if (const auto writer = read_writer(member.path, files::InfoPlace::InHeader))
      named.insert(writer->id);
    folders.insert(member.path.has_parent_path() ? member.path.parent_path() : ".");
  }
  for (const fs::path& folder : folders) {
    std::error_code unreadable;
    for (const fs::path& path :
         std::set<fs::path>(fs::directory_iterator(folder, unreadable), {})) {
      if (!files::names_a_recording(path.native())) continue;
      const auto writer = read_writer(path, files::InfoPlace::InHeader);
      if (writer && writer->is(WriterInfo::kWorker) && writer->named(path) &&
          named.contains(writer->parent) && !named.contains(writer->id)) {
        add_member(*this, {path.lexically_normal(), *writer}, /*is_helper=*/true);
      }
    }
  }
}

std::vector<fs::path> Job::paths() const {
  std::vector<fs::path> all;
  all.reserve(members.size());
  for (const Member& member : members) all.push_back(member.path);
  return all;
}

std::span<const Job::Member> Job::mains() const {
  return {members.begin(), std::ranges::find(members, true, &Member::is_helper)};
}

Coverage Job::coverage() const {
  Coverage coverage = of_files;
  std::vector<int> missing = missing_ranks;
  if (!missing.empty()) {
    const std::vector<int> chosen =
        decode_ranks(BlockIndex(members.front().path, BlockIndex::kOnlyHeader).manifest.ranks);
    const std::set<int> traced(chosen.begin(), chosen.end());
    std::erase_if(missing, [&](int rank) { return !traced.empty() && !traced.contains(rank); });
  }
  if (!missing.empty() && is_meant_whole()) {
    coverage.lose(missing_text(missing) + ": gather the files of all ranks");
  } else if (!missing.empty()) {
    coverage.skip(missing_text(missing) + " from the files named: pass the job's folder");
  }
  for (const Member& member : mains()) {
    if (member.exit.kind == ProcessExit::Kind::Running)
      coverage.skip("the program is still running");
    if (member.exit.kind != ProcessExit::Kind::Unseen) continue;
    coverage.lose(fmt::format(
        "{} does not say how its process ended: read it under its own name, on the host that "
        "wrote it",
        quote(member.path.native())));
  }
  return coverage;
}

std::vector<std::string> Job::notes_to_print() const {
  std::vector<std::string> all(of_files.losses().begin(), of_files.losses().end());
  if (is_meant_whole() && !missing_ranks.empty()) all.push_back(missing_text(missing_ranks));
  all.insert(all.end(), notes.begin(), notes.end());
  return all;
}

}  // namespace simple_trace::recording
