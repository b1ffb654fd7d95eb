#include "recording/files/writer_info.h"

#include <fcntl.h>
#include <mntent.h>
#include <spdlog/fmt/fmt.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstring>
#include <ctime>
#include <sstream>
#include <system_error>

#include "base/clock.h"
#include "base/text.h"
#include "recording/files/names.h"

namespace simple_trace::files {
namespace {

constexpr const char* kAttribute = "user.simple_trace";

constexpr int64_t kSecond = 1'000'000'000;
// Without such a limit, the files of a host that never comes back would stay for ever.
constexpr int64_t kLongestSilence = kSecond * 24 * 60 * 60;

struct RunningProcess {
  int32_t pid = 0;  // 0 if there is none
  uint64_t start_ticks = 0;
};

RunningProcess look_up(const std::string& pid_or_self) {
  constexpr int kFieldsFromStateToStart = 19;
  const std::string text = start_of("/proc/" + pid_or_self + "/stat");
  // Skip the command's name, which is in brackets and may contain any character.
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  std::string field;
  if (!(fields >> field) || field == "Z" || field == "X") return {};
  for (int i = 0; i < kFieldsFromStateToStart; ++i) fields >> field;
  return {static_cast<int32_t>(parse_integer(text.substr(0, text.find(' '))).value_or(0)),
          static_cast<uint64_t>(parse_integer(field).value_or(0))};
}

WriterInfo this_host() {
  WriterInfo here;
  const std::string boot = start_of("/proc/sys/kernel/random/boot_id");
  here.boot = boot.empty() ? 0 : hash_of(boot);
  // The uid is included because a mount of /proc may hide other users' processes.
  here.process_table = identity_of("/proc") + getuid();
  gethostname(here.host.data(), here.host.size() - 1);
  return here;
}

bool locks_span_hosts_at(const std::filesystem::path& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> mounts(setmntent("/proc/mounts", "re"), endmntent);
  const std::string absolute = std::filesystem::absolute(path);
  size_t longest = 0;
  bool spans = false;
  mntent mount{};
  std::array<char, 8192> buffer{};
  while (mounts && getmntent_r(mounts.get(), &mount, buffer.data(), buffer.size()) != nullptr) {
    const std::string folder = std::filesystem::path(mount.mnt_dir) / "";
    if (folder.size() < longest || !absolute.starts_with(folder)) continue;
    longest = folder.size();
    spans = locks_span_hosts(mount.mnt_type, mount.mnt_opts);
  }
  return spans;
}

}  // namespace

std::string_view WriterInfo::host_name() const {
  return {host.data(), strnlen(host.data(), host.size())};
}

bool WriterInfo::named(const std::filesystem::path& path) const {
  return name == hash_of(original_name(path)) || name == hash_of(path.filename().native());
}

uint64_t hash_of(std::string_view text) {
  return XXH3_64bits(text.data(), text.size());
}

uint64_t checksum_of(const WriterInfo& writer) {
  return XXH3_64bits(&writer.id, sizeof(writer) - sizeof(writer.checksum));
}

std::optional<WriterInfo> read_writer(OwnFile& file, InfoPlace place) {
  WriterInfo writer;
  const size_t bytes = place == InfoPlace::InHeader
                           ? file.read_at(WriterInfo::kOffset, &writer, sizeof(writer))
                           : fgetxattr(file.descriptor(), kAttribute, &writer, sizeof(writer));
  const bool sound = bytes == sizeof(writer) && writer.checksum == checksum_of(writer);
  return sound ? std::optional(writer) : std::nullopt;
}

std::optional<WriterInfo> read_writer(const std::filesystem::path& path, InfoPlace place) {
  try {
    OwnFile file(path, O_RDONLY | O_NONBLOCK);
    return read_writer(file, place);
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

void write_writer(OwnFile& file, InfoPlace place, WriterInfo writer) {
  writer.checksum = checksum_of(writer);
  if (place == InfoPlace::InHeader)
    return file.write_at(WriterInfo::kOffset, &writer, sizeof(writer));
  // A failure is ignored, because the lock still shows that the file is in use.
  fsetxattr(file.descriptor(), kAttribute, &writer, sizeof(writer), 0);
}

void sign_as_this_process(WriterInfo& writer) {
  const WriterInfo here = this_host();
  const RunningProcess self = look_up("self");
  std::tie(writer.boot, writer.process_table, writer.host) =
      std::tie(here.boot, here.process_table, here.host);
  writer.pid = getpid();
  writer.pid_in_table = self.pid;
  writer.start_ticks = self.start_ticks;
}

bool is_same_process(const WriterInfo& one, const WriterInfo& other) {
  const auto process_of = [](const WriterInfo& writer) {
    return std::tie(writer.boot, writer.process_table, writer.pid_in_table, writer.start_ticks);
  };
  return one.pid_in_table != 0 && process_of(one) == process_of(other);
}

bool locks_span_hosts(std::string_view type, std::string_view options) {
  const auto has = [all = fmt::format(",{},", options)](std::string_view option) {
    return all.find(fmt::format(",{},", option)) != std::string::npos;
  };
  if (type == "nfs" || type == "nfs4")
    return !has("nolock") && !has("local_lock=all") && !has("local_lock=posix");
  if (type == "lustre") return has("flock");
  return type == "gpfs" || type == "ceph";
}

Liveness liveness_of(const std::filesystem::path& path, const std::optional<WriterInfo>& writer) {
  if (!writer) return OwnFile::is_locked(path) ? Liveness::Alive : Liveness::Gone;
  if (writer->state == WriterInfo::State::SwitchedOff) return Liveness::Gone;
  const WriterInfo here = this_host();
  const bool same_kernel = writer->boot == here.boot && here.boot != 0;
  const bool same_name = writer->host == here.host;
  if (same_kernel && same_name && writer->process_table == here.process_table &&
      writer->pid_in_table != 0) {
    const RunningProcess found = look_up(std::to_string(writer->pid_in_table));
    if (found.pid == 0 || found.start_ticks != writer->start_ticks) return Liveness::Gone;
    // A process that has replaced itself with exec() keeps its pid, but not its lock.
    const bool let_go = writer->is(WriterInfo::kLocks) && found.pid == look_up("self").pid &&
                        !OwnFile::is_locked(path);
    return let_go ? Liveness::Gone : Liveness::Alive;
  }
  if (OwnFile::is_locked(path)) return Liveness::Alive;
  if (writer->state == WriterInfo::State::Exited) return Liveness::Gone;
  if (writer->is(WriterInfo::kLocks) && (same_kernel || locks_span_hosts_at(path)))
    return Liveness::Gone;
  const int64_t silence = wall_time_ns() - modified_ns(path);
  const bool rebooted = same_name && !same_kernel && silence > read_clock(CLOCK_BOOTTIME);
  return rebooted || silence > kLongestSilence ? Liveness::Gone : Liveness::Unknown;
}

int64_t modified_ns(const std::filesystem::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? in_ns(status.st_mtim) : 0;
}

int64_t wall_time_ns() {
  return read_clock(CLOCK_REALTIME);
}

int64_t start_of_process_ns() {
  const auto ticks = static_cast<int64_t>(look_up("self").start_ticks);
  return wall_time_ns() - read_clock(CLOCK_BOOTTIME) + ticks * (kSecond / sysconf(_SC_CLK_TCK));
}

}  // namespace simple_trace::files
