#include "evidence/dump_folder.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/lasting.h"
#include "base/own_file.h"
#include "base/text.h"
#include "evidence/replay_script.h"
#include "files/disk_share.h"
#include "format/json.h"
#include "format/report.h"

namespace simple_trace::evidence {
namespace {

namespace fs = std::filesystem;

constexpr int kMostForFindings = 10;  // in a process
constexpr int kMostInFolder = 100;    // for a rank, with those of its workers and of earlier runs
constexpr uint64_t kMostBytes = uint64_t{8} << 30;
constexpr std::string_view kReplayFile = "replay.py";

// Those for a NaN that reaches the loss are counted apart, so that no others use them up.
bool takes_one_of_the_dumps(const Finding& finding) {
  const std::lock_guard lock(process::mutex());
  auto& counts = lasting([] { return std::map<std::pair<uint32_t, bool>, int>(); });
  const bool reaches_loss = finding.grade == Finding::Grade::ReachesLoss;
  return ++counts[{process::forks, reaches_loss}] <= kMostForFindings;
}

std::string rank_prefix(int rank) {
  return rank != process::kNoRank ? fmt::format("rank{}-", rank) : "";
}

// "rank3-process-2-log-154"
std::string name_for(const Clue& clue) {
  constexpr size_t kMaxOpLength = 60;
  const std::string_view op = clue.op->name_without_overload();
  std::string name =
      fmt::format("{}{}{}-{}", rank_prefix(clue.call.thread.rank), clue.call.thread.name.text(),
                  prefix(op.substr(op.rfind(':') + 1), kMaxOpLength), clue.call.index);
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; }, '-');
  return name;
}

std::string shown(const fs::path& path) {
  std::error_code error;
  const fs::path relative = path.lexically_relative(fs::current_path(error));
  return relative.empty() || *relative.begin() == ".." ? path : relative;
}

// Empty if there can be one.
std::string why_no_replay(const DumpRequest& request, const Exhibit& exhibit) {
  const Op& op = *request.clue.op;
  if (!request.why_no_replay.empty()) return request.why_no_replay;
  if (op.is(Op::kCompiled | Op::kReplay | Op::kNote) ||
      (op.is(Op::kTorchKernel) && !op.has(Fact::Aten, Fact::Collective))) {
    return "it is a fused or hand-written kernel, which is not one of torch's ops";
  }
  if (op.has(Fact::Collective)) return "it is a collective, which needs the other ranks";
  return exhibit.lacks_arguments ? "some of its arguments are missing" : "";
}

void write_file(const fs::path& path, const std::function<void(const Exhibit::Sink&)>& write) {
  OwnFile file(path, O_WRONLY | O_CREAT);
  uint64_t size = 0;
  write([&](std::string_view bytes) {
    file.write_at(size, bytes.data(), bytes.size());
    size += bytes.size();
  });
  file.resize(size);
}

std::string advice_for(const Clue& clue) {
  return fmt::format("run again with at={}", clue.call.text());
}

std::vector<std::string> remarks_on(const DumpRequest& request, const Exhibit& exhibit) {
  std::vector<std::string> remarks = exhibit.remarks;
  if (!request.doubt.empty()) remarks.push_back(request.doubt);
  if (exhibit.second_run_helps) remarks.push_back("to save all of it, " + advice_for(request.clue));
  return remarks;
}

void describe(Finding& finding, const fs::path& subfolder, const DumpRequest& request,
              const Exhibit& exhibit) {
  finding.add("dump", shown(subfolder));
  finding.extra_json["dump"] = subfolder.native();
  if (const std::string why = why_no_replay(request, exhibit); !why.empty()) {
    finding.add("", "there is no replay, because " + why);
  } else if (!request.clue.op->has(Fact::Aten)) {
    finding.add("", "it is a custom op, so there is no replay without the library that defines it");
  }
  for (const std::string& remark : remarks_on(request, exhibit)) finding.add("", remark);
}

}  // namespace

DumpFolder::DumpFolder(const std::string& given, std::vector<std::string> asked_calls)
    : path_(fs::absolute(with_home(given)).lexically_normal()),
      asked_calls_(std::move(asked_calls)) {
  std::error_code error;
  fs::path existing = path_;
  while (!fs::exists(existing, error) && existing.has_relative_path())
    existing = existing.parent_path();
  if (!fs::is_directory(existing, error) || access(existing.c_str(), W_OK | X_OK) != 0) {
    throw std::invalid_argument(
        fmt::format("cannot write dumps to {}, because {} is not a writable folder: name another",
                    quote(given), quote(existing.native())));
  }
}

void DumpFolder::save(Finding& finding) const {
  const DumpRequest request = *std::exchange(finding.dump, {});
  const auto exhibit = request.offered ? request.offered : request.clue.exhibit.lock();
  if (request.clue.op == nullptr)
    return finding.add("dump", "none, because no op raised the error");
  const std::string index = request.clue.call.text();
  if ((!exhibit || exhibit->second_run_helps) && std::ranges::count(asked_calls_, index) > 0)
    return finding.add("dump", "see the one for at=" + index);
  try {
    if (!exhibit) {
      throw std::runtime_error(request.clue.call.thread.pid != process::pid()
                                   ? "the worker could not hand its tensors over"
                                   : "its tensors had not been kept");
    }
    if (!request.is_last && !takes_one_of_the_dumps(finding))
      throw std::runtime_error(fmt::format("this process has made its {} dumps", kMostForFindings));
    describe(finding, write(request, *exhibit, finding_text(finding)), request, *exhibit);
  } catch (const std::exception& failure) {
    finding.add("dump", fmt::format("none: {}", first_line(failure.what())));
    finding.add("", "to save the op's arguments, " + advice_for(request.clue));
  }
}

std::optional<fs::path> DumpFolder::save_asked(Finding& finding, const DumpRequest& request) const {
  try {
    fs::path subfolder = write(request, *request.offered, finding_text(finding));
    describe(finding, subfolder, request, *request.offered);
    return subfolder;
  } catch (const std::exception& failure) {
    finding.add("dump", fmt::format("none: {}", first_line(failure.what())));
    return std::nullopt;
  }
}

fs::path DumpFolder::write(const DumpRequest& request, const Exhibit& exhibit,
                           const std::string& report) const {
  if (exhibit.size() > kMostBytes)
    throw std::runtime_error(fmt::format("it would take more than {} GB", kMostBytes >> 30));
  fs::create_directories(path_);
  // The program needs the disk too, for its checkpoints.
  if (!files::has_room_for(exhibit.size(), path_))
    throw std::runtime_error("it would take more than half of the disk's free space");
  fs::path subfolder = make_subfolder(request.clue);
  try {
    for (const Exhibit::File& file : exhibit.files) write_file(subfolder / file.name, file.write);
    write_replay(subfolder, request, exhibit, report);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(subfolder, ignored);
    throw;
  }
  return subfolder;
}

fs::path DumpFolder::make_subfolder(const Clue& clue) const {
  const std::string rank = rank_prefix(clue.call.thread.rank);
  const auto is_dump = [&](const fs::directory_entry& entry) {
    std::error_code error;
    return entry.path().filename().native().starts_with(rank) &&
           fs::exists(entry.path() / kReplayFile, error);
  };
  if (std::ranges::count_if(fs::directory_iterator(path_), is_dump) >= kMostInFolder) {
    throw std::runtime_error(fmt::format("{} holds {} dumps already, so delete some",
                                         quote(shown(path_)), kMostInFolder));
  }
  const std::string name = name_for(clue);
  fs::path subfolder = path_ / name;
  for (int attempt = 2; !fs::create_directory(subfolder); ++attempt)
    subfolder = path_ / fmt::format("{}.{}", name, attempt);
  return subfolder;
}

void write_replay(const fs::path& subfolder, const DumpRequest& request, const Exhibit& exhibit,
                  const std::string& report) {
  Json lines = Json::array();
  for (std::string_view rest = report; !rest.empty(); rest.remove_prefix(rest.find('\n') + 1))
    lines.push_back(rest.substr(0, rest.find('\n')));
  const Json facts{{"report", std::move(lines)},
                   {"op", request.clue.op->name.text()},
                   {"errors", request.errors},
                   {"non_finite", request.non_finite},
                   {"why_no_replay", why_no_replay(request, exhibit)},
                   {"remarks", remarks_on(request, exhibit)}};
  // With no apostrophe left in it, nothing can end the script's string early.
  std::string text;
  for (const char letter :
       facts.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace))
    text += letter == '\'' ? std::string_view("\\u0027") : std::string_view(&letter, 1);
  std::string script(kReplayScript);
  script.replace(script.find(kReplayPlaceholder), kReplayPlaceholder.size(), "r'''" + text + "'''");
  write_file(subfolder / kReplayFile, [&](const Exhibit::Sink& sink) { sink(script); });
}

}  // namespace simple_trace::evidence
