#include "dump/dump_folder.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/escaping.h"
#include "base/own_file.h"
#include "base/text.h"
#include "dump/replay.py.h"
#include "recording/files/disk_share.h"
#include "report/json.h"
#include "report/report.h"

namespace simple_trace::dump {
namespace {

constexpr std::string_view kReplayPlaceholder = R"("{}")";
namespace fs = std::filesystem;

constexpr int kMostForFindings = 10;  // in a process
constexpr int kMostInFolder = 100;    // for a rank, with those of its workers and of earlier runs
constexpr uint64_t kMostBytes = uint64_t{8} << 30;
constexpr std::string_view kReplayFile = "replay.py";

// Those for a NaN that reaches the loss are counted apart, so that no others use them up.
bool takes_one_of_the_dumps(const Finding& finding) {
  const std::lock_guard lock(process::mutex());
  auto& counts = process::per_process([] { return std::map<bool, int>(); });
  return ++counts[finding.grade == Finding::Grade::ReachesLoss] <= kMostForFindings;
}

std::string rank_prefix(int rank) {
  return rank != process::kNoRank ? fmt::format("rank{}-", rank) : "";
}

// "rank3-process-2-log-154"
std::string name_for(const DumpHandle& handle) {
  constexpr size_t kMaxOpLength = 60;
  const std::string_view op = handle.op->name_without_overload();
  std::string name =
      fmt::format("{}{}{}-{}", rank_prefix(handle.call.thread.rank), handle.call.thread.name.text(),
                  prefix(op.substr(op.rfind(':') + 1), kMaxOpLength), handle.call.index);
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
std::string why_no_replay(const DumpRequest& request, const DumpFiles& dump_files) {
  const Op& op = *request.handle.op;
  if (!request.why_no_replay.empty()) return request.why_no_replay;
  if (op.is(Op::kCompiled | Op::kReplay | Op::kNote) ||
      (op.is(Op::kTorchKernel) && !op.has(Fact::Aten, Fact::Collective))) {
    return "it is a fused or hand-written kernel, which is not one of torch's ops";
  }
  if (op.has(Fact::Collective)) return "it is a collective, which needs the other ranks";
  return dump_files.lacks_arguments ? "some of its arguments are missing" : "";
}

void write_file(const fs::path& path, const std::function<void(const DumpFiles::Sink&)>& write) {
  OwnFile file(path, O_WRONLY | O_CREAT);
  uint64_t size = 0;
  write([&](std::string_view bytes) {
    file.write_at(size, bytes.data(), bytes.size());
    size += bytes.size();
  });
  file.resize(size);
}

std::string advice_for(const DumpHandle& handle) {
  return fmt::format("run again with at={}", handle.call.text());
}

std::vector<std::string> remarks_on(const DumpRequest& request, const DumpFiles& dump_files) {
  std::vector<std::string> remarks = dump_files.remarks;
  if (!request.doubt.empty()) remarks.push_back(request.doubt);
  if (dump_files.second_run_helps)
    remarks.push_back("to save all of it, " + advice_for(request.handle));
  return remarks;
}

void describe(Finding& finding, const fs::path& subfolder, const DumpRequest& request,
              const DumpFiles& dump_files) {
  finding.add("dump", shown(subfolder));
  finding.extra_json["dump"] = subfolder.native();
  if (const std::string why = why_no_replay(request, dump_files); !why.empty()) {
    finding.add("", "there is no replay, because " + why);
  } else if (!request.handle.op->has(Fact::Aten)) {
    finding.add("", "it is a custom op, so there is no replay without the library that defines it");
  }
  for (const std::string& remark : remarks_on(request, dump_files)) finding.add("", remark);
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
  const auto dump_files = request.files ? request.files : request.handle.dump_files.lock();
  if (request.handle.op == nullptr)
    return finding.add("dump", "none, because no op raised the error");
  const std::string index = request.handle.call.text();
  if ((!dump_files || dump_files->second_run_helps) && std::ranges::count(asked_calls_, index) > 0)
    return finding.add("dump", "see the one for at=" + index);
  try {
    if (!dump_files) {
      throw std::runtime_error(request.handle.call.thread.pid != process::pid()
                                   ? "the worker could not hand its tensors over"
                                   : "its tensors had not been kept");
    }
    if (!request.is_last && !takes_one_of_the_dumps(finding))
      throw std::runtime_error(fmt::format("this process has made its {} dumps", kMostForFindings));
    describe(finding, write(request, *dump_files, finding_text(finding)), request, *dump_files);
  } catch (const std::exception& failure) {
    finding.add("dump", fmt::format("none: {}", first_line(failure.what())));
    finding.add("", "to save the op's arguments, " + advice_for(request.handle));
  }
}

std::optional<fs::path> DumpFolder::save_asked(Finding& finding, const DumpRequest& request) const {
  try {
    fs::path subfolder = write(request, *request.files, finding_text(finding));
    describe(finding, subfolder, request, *request.files);
    return subfolder;
  } catch (const std::exception& failure) {
    finding.add("dump", fmt::format("none: {}", first_line(failure.what())));
    return std::nullopt;
  }
}

fs::path DumpFolder::write(const DumpRequest& request, const DumpFiles& dump_files,
                           const std::string& report) const {
  if (dump_files.size() > kMostBytes)
    throw std::runtime_error(fmt::format("it would take more than {} GB", kMostBytes >> 30));
  fs::create_directories(path_);
  // The program needs the disk too, for its checkpoints.
  if (!files::has_room_for(dump_files.size(), path_))
    throw std::runtime_error("it would take more than half of the disk's free space");
  fs::path subfolder = make_subfolder(request.handle);
  try {
    for (const DumpFiles::File& file : dump_files.files)
      write_file(subfolder / file.name, file.write);
    write_replay(subfolder, request, dump_files, report);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(subfolder, ignored);
    throw;
  }
  return subfolder;
}

fs::path DumpFolder::make_subfolder(const DumpHandle& handle) const {
  const std::string rank = rank_prefix(handle.call.thread.rank);
  const auto is_dump = [&](const fs::directory_entry& entry) {
    std::error_code error;
    return entry.path().filename().native().starts_with(rank) &&
           fs::exists(entry.path() / kReplayFile, error);
  };
  if (std::ranges::count_if(fs::directory_iterator(path_), is_dump) >= kMostInFolder) {
    throw std::runtime_error(fmt::format("{} holds {} dumps already, so delete some",
                                         quote(shown(path_)), kMostInFolder));
  }
  const std::string name = name_for(handle);
  fs::path subfolder = path_ / name;
  for (int attempt = 2; !fs::create_directory(subfolder); ++attempt)
    subfolder = path_ / fmt::format("{}.{}", name, attempt);
  return subfolder;
}

void write_replay(const fs::path& subfolder, const DumpRequest& request,
                  const DumpFiles& dump_files, const std::string& report) {
  Json lines = Json::array();
  for (std::string_view rest = report; !rest.empty(); rest.remove_prefix(rest.find('\n') + 1))
    lines.push_back(rest.substr(0, rest.find('\n')));
  const Json facts{{"report", std::move(lines)},
                   {"op", request.handle.op->name.text()},
                   {"errors", request.errors},
                   {"non_finite", request.non_finite},
                   {"why_no_replay", why_no_replay(request, dump_files)},
                   {"remarks", remarks_on(request, dump_files)}};
  const std::string text = without_apostrophes(
      facts.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
  std::string script(kReplayScript);
  script.replace(script.find(kReplayPlaceholder), kReplayPlaceholder.size(), "r'''" + text + "'''");
  write_file(subfolder / kReplayFile, [&](const DumpFiles::Sink& sink) { sink(script); });
}

}  // namespace simple_trace::dump
