#include "recording/files/runs.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>

namespace simple_trace::files {
namespace {

bool claims_a_rank(const WriterInfo& writer) {
  return writer.rank != process::kNoRank && !writer.is(WriterInfo::kWorker);
}

// Finds processes that claim a rank without being one. A launcher may have a rank in its
// environment, and a rank's subprocess inherits that rank's variables.
std::set<uint64_t> find_false_ranks(const std::vector<WrittenFile>& files) {
  std::map<uint64_t, const WriterInfo*> ranks;
  for (const WrittenFile& file : files) {
    if (claims_a_rank(file.writer)) ranks[file.writer.id] = &file.writer;
  }
  std::set<uint64_t> false_ranks;
  for (const auto& [id, child] : ranks) {
    const auto found = ranks.find(child->parent);
    if (found == ranks.end()) continue;
    const WriterInfo& parent = *found->second;
    if (!parent.is(WriterInfo::kJoined) &&
        (child->is(WriterInfo::kJoined) || child->rank == parent.rank)) {
      false_ranks.insert(parent.id);
    } else if (!child->is(WriterInfo::kJoined) && child->rank == parent.rank) {
      false_ranks.insert(id);
    }
  }
  return false_ranks;
}

// Ranks that were started together.
struct RankGroup {
  std::pair<uint64_t, int32_t> kind;
  std::map<int32_t, WrittenFile> ranks{};
  int64_t last_alive_ns = 0;

  static std::pair<uint64_t, int32_t> kind_of(const WriterInfo& writer) {
    return {writer.launch, writer.ranks};
  }
};

// No identifier is unique to a launch, so ranks are grouped by whether they ran at the same time. A
// rank that died before the others began, or began after they ended, joins the launch that lacks
// it.
std::vector<RankGroup> find_rank_groups(const std::vector<WrittenFile>& ranks) {
  std::vector<RankGroup> overlapping;
  for (const WrittenFile& file : ranks) {
    const auto kind = RankGroup::kind_of(file.writer);
    auto launch = std::ranges::find(overlapping | std::views::reverse, kind, &RankGroup::kind);
    if (launch == overlapping.rend() || launch->ranks.contains(file.writer.rank) ||
        launch->last_alive_ns < file.writer.began_ns) {
      overlapping.push_back({kind});
      launch = overlapping.rbegin();
    }
    launch->ranks.emplace(file.writer.rank, file);
    launch->last_alive_ns = std::max(launch->last_alive_ns, file.last_alive_ns);
  }
  std::vector<RankGroup> launches;
  for (RankGroup& part : overlapping) {
    const auto before =
        std::ranges::find(launches | std::views::reverse, part.kind, &RankGroup::kind);
    const auto is_taken = [&](const auto& rank) { return before->ranks.contains(rank.first); };
    if (before == launches.rend() || std::ranges::any_of(part.ranks, is_taken)) {
      launches.push_back(std::move(part));
    } else {
      before->ranks.merge(part.ranks);
    }
  }
  return launches;
}

class RunSorter {
 public:
  void add(RankGroup& launch) {
    runs.emplace_back();
    for (auto& [rank, file] : launch.ranks) {
      children_in_[file.writer.parent].push_back(runs.size() - 1);
      join(runs.size() - 1, std::move(file), &ProgramRun::mains);
    }
  }

  // Ancestors must be added before their descendants.
  void add(WrittenFile file) {
    const WriterInfo& writer = file.writer;
    const bool is_worker = writer.is(WriterInfo::kWorker);
    if (const auto parent = run_of_.find(writer.parent); parent != run_of_.end())
      return join(parent->second, std::move(file), &ProgramRun::helpers);
    // A launcher joins the run of the last ranks that it started. A child without a rank joins the
    // run of its siblings that have one.
    const auto relatives = children_in_.find(is_worker ? writer.parent : writer.id);
    if (relatives != children_in_.end()) {
      size_t run = relatives->second.front();
      for (const size_t later : relatives->second) {
        if (!is_worker || runs[later].began_ns <= file.last_alive_ns) run = later;
      }
      return join(run, std::move(file), &ProgramRun::helpers);
    }
    if (const auto run = is_worker ? run_lacking_rank_of(file) : std::nullopt)
      return join(*run, std::move(file), &ProgramRun::helpers);
    runs.emplace_back();
    // Workers of the same parent form one run, even if the parent ran no op and so has no file.
    if (is_worker) run_of_[writer.parent] = runs.size() - 1;
    join(runs.size() - 1, std::move(file), is_worker ? &ProgramRun::helpers : &ProgramRun::mains);
  }

  std::vector<ProgramRun> runs;

 private:
  // Finds the run of a worker whose parent rank left no file of its own.
  [[nodiscard]] std::optional<size_t> run_lacking_rank_of(const WrittenFile& worker) const {
    const WriterInfo& writer = worker.writer;
    if (writer.rank == process::kNoRank) return std::nullopt;
    for (size_t run = runs.size(); run-- > 0;) {
      const std::vector<WrittenFile>& mains = runs[run].mains;
      if (mains.empty() || mains.front().writer.rank == process::kNoRank ||
          mains.front().writer.launch != writer.launch ||
          runs[run].began_ns > worker.last_alive_ns) {
        continue;
      }
      const auto is_its_rank = [&](const WrittenFile& main) {
        return main.writer.rank == writer.rank;
      };
      return std::ranges::none_of(mains, is_its_rank) ? std::optional(run) : std::nullopt;
    }
    return std::nullopt;
  }

  void join(size_t run, WrittenFile file, std::vector<WrittenFile> ProgramRun::* role) {
    if (role == &ProgramRun::mains || runs[run].mains.empty())
      runs[run].began_ns = std::min(runs[run].began_ns, file.writer.began_ns);
    // A launcher's other children do not belong to the run of its last ranks.
    if (!children_in_.contains(file.writer.id) || role == &ProgramRun::mains)
      run_of_[file.writer.id] = run;
    (runs[run].*role).push_back(std::move(file));
  }

  std::map<uint64_t, size_t> run_of_;                    // by a writer's id
  std::map<uint64_t, std::vector<size_t>> children_in_;  // by the id of the ranks' parent
};

}  // namespace

WrittenFile::WrittenFile(std::filesystem::path file, const WriterInfo& by)
    : path(std::move(file)),
      writer(by),
      liveness(liveness_of(path, by)),
      last_alive_ns(liveness == Liveness::Alive             ? INT64_MAX
                    : by.state == WriterInfo::State::Exited ? by.exited_ns
                                                            : modified_ns(path)) {}

bool WrittenFile::failed() const {
  return writer.state == WriterInfo::State::Exited
             ? writer.status != 0
             : writer.state == WriterInfo::State::Tracing && liveness == Liveness::Gone;
}

std::vector<const WrittenFile*> ProgramRun::files() const {
  std::vector<const WrittenFile*> all;
  for (const auto* group : {&mains, &helpers}) {
    for (const WrittenFile& file : *group) all.push_back(&file);
  }
  return all;
}

const WrittenFile* ProgramRun::failure() const {
  const WrittenFile* first = nullptr;
  // Healthy programs kill their workers too.
  for (const WrittenFile& file : mains.empty() ? helpers : mains) {
    if (file.failed() && (first == nullptr || file.last_alive_ns < first->last_alive_ns))
      first = &file;
  }
  return first;
}

const WrittenFile* ProgramRun::unfinished() const {
  const auto& deciding = mains.empty() ? helpers : mains;
  const auto found = std::ranges::find_if(deciding, [](const WrittenFile& file) {
    return file.liveness != Liveness::Gone && file.writer.state == WriterInfo::State::Tracing;
  });
  return found != deciding.end() ? &*found : nullptr;
}

std::vector<ProgramRun> sort_into_runs(std::vector<WrittenFile> files) {
  std::ranges::stable_sort(files, {}, [](const WrittenFile& file) { return file.writer.began_ns; });
  const std::set<uint64_t> false_ranks = find_false_ranks(files);
  std::vector<WrittenFile> ranks;
  std::vector<WrittenFile> others;
  for (WrittenFile& file : files) {
    const bool is_rank = claims_a_rank(file.writer) && !false_ranks.contains(file.writer.id);
    (is_rank ? ranks : others).push_back(std::move(file));
  }
  // Workers go last, because a parent that enabled its output again has a new start time, and may
  // then seem younger than its workers.
  std::ranges::stable_partition(
      others, [](const WrittenFile& file) { return !file.writer.is(WriterInfo::kWorker); });
  RunSorter sorter;
  for (RankGroup& launch : find_rank_groups(ranks)) sorter.add(launch);
  for (WrittenFile& file : others) sorter.add(std::move(file));
  std::ranges::stable_sort(sorter.runs, {}, &ProgramRun::began_ns);
  return std::move(sorter.runs);
}

}  // namespace simple_trace::files
