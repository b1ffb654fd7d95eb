#include "session/destination.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <random>
#include <stdexcept>
#include <system_error>

#include "base/leaked_singleton.h"
#include "base/process.h"
#include "base/text.h"
#include "recording/files/earlier_runs.h"
#include "recording/files/ownership.h"
#include "recording/files/start_marker.h"
#include "recording/files/writer_info.h"
#include "recording/write/spare_recorders.h"

namespace simple_trace {
namespace {

namespace fs = std::filesystem;
using files::WriterInfo;

constexpr size_t kMaxDestinations = 1000;

std::map<std::string, std::shared_ptr<Destination>>& destinations() {
  return leaked_singleton([] { return std::map<std::string, std::shared_ptr<Destination>>(); });
}

bool names_descriptor(const fs::path& path) {
  const std::string& text = path.native();
  return text.starts_with("/dev/std") || text.starts_with("/dev/fd/") ||
         text.starts_with("/proc/self/fd/");
}

bool names_stream(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_other(path, unreadable) || names_descriptor(path);
}

fs::path resolve(const std::string& output) {
  const fs::path path = with_home(output);
  std::error_code error;
  const fs::path resolved =
      names_stream(path) ? path
                         : fs::weakly_canonical(files::behind_links(fs::absolute(path)), error);
  return error ? fs::absolute(path) : resolved;
}

// With standard output closed, /dev/stdout leads to whichever file has taken its number.
bool names_lost_console(const fs::path& path) {
  const auto is_lost = [&](Console console, const char* name, const char* number) {
    return (path.filename() == name || path.filename() == number) && !console_target(console);
  };
  return names_descriptor(path) &&
         (is_lost(Console::Out, "stdout", "1") || is_lost(Console::Err, "stderr", "2"));
}

[[noreturn]] void refuse_path(const fs::path& path, std::string_view reason) {
  throw std::invalid_argument(
      fmt::format("cannot write the trace to {}: {}", quote(path.native()), reason));
}

void check_writable(const fs::path& path) {
  const auto refuse = [&](const std::string& reason) { refuse_path(path, reason); };
  std::error_code error;
  if (fs::is_directory(path, error) || !path.has_filename()) {
    refuse("it is a folder; name a file in it");
  }
  if (error == std::errc::filename_too_long) refuse("the name is too long; shorten it");
  if (names_lost_console(path)) refuse("the program has closed it; name a file");
  // A trailing slash makes access() fail for a parent that is a plain file.
  const fs::path target = names_stream(path) ? path : path.parent_path() / "";
  if (!names_stream(path)) fs::create_directories(path.parent_path(), error);
  if (access(target.c_str(), W_OK) == 0) return;
  const std::error_code reason =
      errno == ENOENT && error ? error : std::error_code(errno, std::generic_category());
  refuse(reason.message() + "; choose another path");
}

// Runs an update of a file's header. If that fails, the program must carry on all the same.
template <class Tell>
void tell_file(const Tell& tell) {
  const std::lock_guard lock(process::mutex());
  try {
    tell();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

std::shared_ptr<Destination> Destination::named(const std::string& output) {
  static uint64_t namings = 0;
  auto& by_spelling =
      leaked_singleton([] { return std::map<std::string, std::weak_ptr<Destination>>(); });
  if (const auto seen = by_spelling.find(output); seen != by_spelling.end()) {
    if (auto known = seen->second.lock(); known && known->is_open_at(output)) {
      known->last_named_ = ++namings;
      return known;
    }
  }
  auto& all = destinations();
  const bool is_console = output.empty() || output == "stdout" || output == "stderr";
  const fs::path path = is_console ? fs::path(output.empty() ? "stdout" : output) : resolve(output);
  if (!is_console) check_writable(path);
  if (!all.contains(path)) {
    if (all.size() >= kMaxDestinations) {
      all.erase(std::ranges::min_element(all, {}, [](const auto& entry) {
        return std::pair(entry.second.use_count() > 1, entry.second->last_named_);
      }));
    }
    auto made = is_console
                    ? std::make_shared<Destination>(path == "stdout" ? Console::Out : Console::Err)
                    : std::make_shared<Destination>(path, output);
    all.emplace(path, std::move(made));
  }
  const std::shared_ptr<Destination>& found = all.at(path);
  found->last_named_ = ++namings;
  if (by_spelling.size() >= kMaxDestinations) by_spelling.clear();
  by_spelling[output] = found;
  if (found->is_stream()) found->stream_ = identity_of(path);
  if (found->in_use_.expired()) found->writer_.began_ns = files::wall_time_ns();
  return found;
}

void Destination::start_afresh(const std::string& output) {
  const std::shared_ptr<Destination> old = named(output);
  if (!old->output_file_ || !old->in_use_.expired()) return;
  recording::close_spare_recorders(old->output_file_.get());
  old->output_file_ = nullptr;
  destinations().erase(old->path_);
}

fs::path Destination::written_path() const {
  return output_file_ ? output_file_->file().path() : path_;
}

bool Destination::stays_open() const {
  return output_file_ && forks_ == process::forks && output_file_->was_opened_before() &&
         output_file_->spares + output_file_->users > 0;
}

// One system call shows that the current folder and the links on the way are as they were.
bool Destination::is_open_at(const std::string& output) const {
  if (!stays_open()) return false;
  const std::string& path = output_file_->file().path().native();
  return identity_of(output.substr(0, output.rfind('/') + 1) + path.substr(path.rfind('/') + 1)) ==
         output_file_->file().identity();
}

Destination::Destination(fs::path path, const std::string& given)
    : path_(std::move(path)),
      given_path_(fs::absolute(with_home(given))),
      stream_(names_stream(path_) ? identity_of(path_) : 0) {
  if (is_stream()) return;
  // glibc's is the only exit handler that is told the status.
  static bool registered = false;
  if (!std::exchange(registered, true))
    on_exit([](int status, void* /*argument*/) { note_exit(status); }, nullptr);
  std::optional<files::OutputOwner> ancestor = files::inherited_owner(path_);
  if (ancestor && ancestor->pid == getpid()) ancestor.reset();  // this process, before an exec()
  if (!ancestor) refuse_if_foreign();
  begin_as_child_of(ancestor);
  identify();
}

// Opening the file later reads all of it, and takes another name if need be.
void Destination::refuse_if_foreign() const {
  constexpr uint64_t kBytesLookedAt = 1 << 20;
  const fs::path plain = files::behind_links(names().of_rank(process::rank()));
  const auto [identity, size] = identity_and_size_of(plain);
  // Another traced process may be setting the file aside just now.
  if (size > 0 && !files::holds_only_a_trace(plain, info_place_for(names()), kBytesLookedAt) &&
      identity_of(plain) == identity) {
    refuse_path(plain, "it holds something other than a trace; move it, or choose another path");
  }
}

void Destination::note_start() {
  if (is_stream() || forks_ != process::forks || output_file_ || writer_.is(WriterInfo::kWorker))
    return;
  const bool is_own = files::leave_start_marker(path_) || marker_ == Marker::Left;
  marker_ = is_own ? Marker::Left : Marker::Found;
}

// An earlier run's marker stays, because nothing has been recorded since that run.
void Destination::note_end() {
  if (marker_ != Marker::Left || !awaits_first_op()) return;
  files::remove_start_marker(path_);
  marker_ = Marker::Removed;
}

// The first op of any descendant removes the marker too, so a launcher does not count.
bool Destination::awaits_first_op() const {
  if (marker_ == Marker::None || output_file_ || forks_ != process::forks) return false;
  return identity_of(files::start_marker(path_)) != 0;
}

void Destination::begin_as_child_of(std::optional<files::OutputOwner> ancestor) {
  forks_ = process::forks;
  ancestor_ = ancestor;
  marker_ = Marker::None;
  output_file_ = nullptr;
  in_use_.reset();
  std::random_device random;
  writer_ = {.id = std::uniform_int_distribution<uint64_t>(1)(random),
             .parent = ancestor ? ancestor->id : 0,
             .output = files::hash_of(path_.filename().native()),
             .began_ns = files::wall_time_ns()};
  files::sign_as_this_process(writer_);
  is_own_task_ = !ancestor;
  if (!ancestor) return;
  // A process that a supervisor or launcher starts is a run of its own, not a worker. Such parents
  // are recognised by having written no trace themselves.
  const auto ancestor_writes = [&] {
    const auto found = read_writer(names().of_rank(ancestor->rank), info_place_for(names()));
    return found && found->id == ancestor->id;
  };
  if (process::is_worker() || ancestor_writes()) writer_.flags = WriterInfo::kWorker;
}

bool Destination::identify() {
  if (forks_ != process::forks) begin_as_child_of(owner_);
  const auto role = [this] { return std::tuple(writer_.rank, writer_.ranks, writer_.flags); };
  const auto before = role();
  const process::Membership job = process::membership();
  const uint64_t task = process::task_signature();
  is_own_task_ = is_own_task_ || job.joined ||
                 (job.rank != process::kNoRank && job.rank != ancestor_->rank &&
                  job.rank != ancestor_->rank_from_launcher) ||
                 (!process::is_worker() && task != ancestor_->task);
  if (is_own_task_) writer_.flags = job.joined ? WriterInfo::kJoined : 0;
  const bool is_worker = writer_.is(WriterInfo::kWorker);
  writer_.rank = is_worker ? ancestor_->rank : job.rank;
  writer_.ranks = job.ranks;
  writer_.launch = process::launch_signature();
  owner_ = is_worker ? *ancestor_
                     : files::OutputOwner{writer_.id, writer_.pid, writer_.rank,
                                          process::rank_from_launcher(), task};
  files::tell_descendants(path_, owner_);
  return role() != before;
}

std::shared_ptr<OwnFile> Destination::open_stream() const {
  if (identity_of(path_) != stream_ || names_lost_console(path_)) {
    throw std::system_error(EBADF, std::generic_category(),
                            "the program has closed " + quote(path_.native()));
  }
  return std::make_shared<OwnFile>(path_, O_WRONLY | O_APPEND);
}

std::shared_ptr<files::OutputFile> Destination::open_file() {
  const bool is_settled = stays_open() && writer_.rank == process::rank();
  const bool has_moved = !is_settled && identify();
  if (output_file_ && !output_file_->resume()) {
    recording::close_spare_recorders(output_file_.get());
    output_file_ = nullptr;
    in_use_.reset();
  }
  if (!output_file_) {
    if (is_settled) writer_.began_ns = files::wall_time_ns();
    const bool wants_plain_name = is_own_task_ || writer_.rank != process::kNoRank;
    output_file_ = std::make_shared<files::OutputFile>(names(), writer_, wants_plain_name);
  } else if (has_moved) {
    output_file_->become(writer_);
  }
  if (auto shared = in_use_.lock()) return shared;
  ++output_file_->users;
  std::shared_ptr<files::OutputFile> shared(
      output_file_.get(),
      [output_file = output_file_, forks = forks_](files::OutputFile* /*same*/) {
        // In a forked child the file is still the parent's.
        tell_file([&] {
          if (--output_file->users == 0 && forks == process::forks) output_file->suspend();
        });
      });
  in_use_ = shared;
  return shared;
}

void Destination::follow_rank() {
  const std::lock_guard lock(process::mutex());
  for (const auto& [name, destination] : destinations()) {
    if (destination->console_ || destination->is_stream()) continue;
    tell_file([&, &each = *destination] {
      if (!each.identify() || !each.output_file_) return;
      recording::close_spare_recorders(each.output_file_.get());
      each.output_file_->become(each.writer_);
      if (each.output_file_->users == 0) each.output_file_->file().release();
    });
  }
}

void Destination::note_exit(int status) {
  const std::lock_guard lock(process::mutex());
  recording::close_spare_recorders();
  for (const auto& [name, destination] : destinations()) {
    const std::shared_ptr<files::OutputFile>& output_file = destination->output_file_;
    if (status == 0) destination->note_end();
    // The program may have left its traced block by the very exit.
    if (status != 0 && destination->marker_ == Marker::Removed) destination->note_start();
    if (!output_file || destination->forks_ != process::forks) continue;
    if (status == 0 && output_file->writer().state == WriterInfo::State::SwitchedOff) continue;
    tell_file([&] { output_file->note_exit(status); });
    if (output_file->users == 0) output_file->file().release();
  }
}

void Destination::note_exec(bool is_under_way) {
  const std::lock_guard lock(process::mutex());
  for (const auto& [name, destination] : destinations()) {
    const std::shared_ptr<files::OutputFile>& output_file = destination->output_file_;
    if (output_file && output_file->users > 0 && destination->forks_ == process::forks)
      tell_file([&] { output_file->note_exec(is_under_way); });
  }
}

}  // namespace simple_trace
