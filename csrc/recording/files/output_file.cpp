#include "recording/files/output_file.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <system_error>

#include "base/messages.h"
#include "base/text.h"
#include "recording/files/earlier_runs.h"
#include "recording/files/ownership.h"
#include "recording/files/start_marker.h"
#include "recording/files/workers.h"

namespace simple_trace::files {

namespace fs = std::filesystem;

OutputFile::OutputFile(FileNames names, const WriterInfo& writer, bool wants_plain_name)
    : names_(std::move(names)), place_(info_place_for(names_)), writer_(writer) {
  if (writer_.is(WriterInfo::kWorker)) {
    const Workers siblings(names_, writer_.parent, writer_.rank, {});
    // The first worker cleans up, because a parent that runs no op never gets the chance.
    if (siblings.empty() && writer_.rank == process::kNoRank) delete_surplus_runs(names_, writer_);
    const fs::path path = reserve_name_with_pid(writer_.pid, writer_.rank);
    (void)siblings.take_over_one(path);
    open_as(path);
    return;
  }
  const fs::path plain = prepare_plain_name(/*tidies=*/!wants_plain_name);
  if (wants_plain_name) {
    const NameLock name_lock(plain);
    const bool is_unused = name_lock && is_empty_file(plain) && !read_writer(plain, place_) &&
                           !OwnFile::is_locked(plain);
    has_plain_name_ = is_unused || (name_lock && free_plain_name(plain));
    if (has_plain_name_) {
      if (!is_unused) OwnFile(plain, O_WRONLY | O_CREAT | O_EXCL).release();
      open_as(plain);
      return;
    }
  }
  open_as(reserve_name_with_pid(writer_.pid, writer_.rank));
}

fs::path OutputFile::prepare_plain_name(bool tidies) const {
  fs::path plain = behind_links(names_.of_rank(writer_.rank));
  if (tidies || fs::exists(plain)) delete_surplus_runs(names_.in(plain.parent_path()), writer_);
  return plain;
}

void OutputFile::open_as(const fs::path& path) {
  file_ =
      std::make_unique<OwnFile>(path, place_ == InfoPlace::InHeader ? O_RDWR : O_RDWR | O_APPEND);
  if (file_->lock()) writer_.flags |= WriterInfo::kLocks;
  writer_.name = hash_of(path.filename().native());
  write_writer(*file_, place_, writer_);
  remove_start_marker(names_.output());
}

// Exclusive creation is atomic across hosts, so two processes with one pid get different names.
fs::path OutputFile::reserve_name_with_pid(int pid, int rank) const {
  for (int attempt = 1;; ++attempt) {
    try {
      return OwnFile(names_.of_process(pid, rank, attempt), O_WRONLY | O_CREAT | O_EXCL).path();
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::file_exists) throw;
    }
  }
}

bool OutputFile::free_plain_name(const fs::path& path) {
  if (!fs::exists(fs::symlink_status(path))) return true;
  std::optional<WriterInfo> holder = read_writer(path, place_);
  const Liveness liveness = liveness_of(path, holder);
  const bool joined = writer_.is(WriterInfo::kJoined);
  if (holder && joined && holder->id == writer_.parent && !holder->is(WriterInfo::kJoined)) {
    // The file belongs to our launcher, which had this rank only in its environment. Move it aside.
    const fs::path launchers = reserve_name_with_pid(holder->pid, process::kNoRank);
    fs::rename(path, launchers);
    holder->name = hash_of(launchers.filename().native());
    OwnFile moved(launchers, O_RDWR);
    write_writer(moved, place_, *holder);
    return true;
  }
  if (liveness == Liveness::Unknown) {
    report_later(fmt::format(
        "{} may still be written on {}, whose locks do not show here, so this run's file has its "
        "pid in its name; to read it, give simple-trace the folder",
        quote(path.native()), quote(holder->host_name())));
  }
  // A process that started after this one is not an earlier run, even if it has already finished.
  const bool is_peer = holder && holder->began_ns >= writer_.began_ns && !joined;
  if (liveness != Liveness::Gone || is_peer) return false;
  if (!holds_only_a_trace(path, place_)) {
    report_later(fmt::format(
        "{} holds something other than a trace, so this run's file has its pid in its name",
        quote(path.native())));
    return false;
  }
  if (holder && holder->state == WriterInfo::State::Tracing && is_same_process(*holder, writer_)) {
    holder->state = WriterInfo::State::SwitchedOff;  // it did not crash, but called exec()
    OwnFile before_exec(path, O_RDWR);
    write_writer(before_exec, place_, *holder);
  }
  if (holder && !WrittenFile(path, *holder).failed()) writer_.flags |= WriterInfo::kAfterCleanRun;
  set_aside(path, place_);
  return true;
}

bool OutputFile::is_intact() {
  if (abandoned_) return false;
  const auto found = read_writer(*file_, place_);
  // A rank that this process launched may have renamed the file.
  if (found && found->id == writer_.id) writer_.name = found->name;
  return found ? found->id == writer_.id : place_ == InfoPlace::InAttribute;
}

void OutputFile::abandon() {
  abandoned_ = true;
  file_->unlock();
}

void OutputFile::update() {
  if (is_intact()) write_writer(*file_, place_, writer_);
}

bool OutputFile::set_state_quickly(WriterInfo::State from, WriterInfo::State to) {
  if (spares == 0 || abandoned_ || writer_.state != from) return false;
  if (!mapped_writer_) mapped_writer_.emplace(*file_);
  if (!mapped_writer_->set_state(writer_.id, to)) return false;
  writer_.state = to;
  return true;
}

void OutputFile::suspend() {
  using enum WriterInfo::State;
  if (!set_state_quickly(Tracing, SwitchedOff)) {
    if (writer_.state == Tracing) writer_.state = SwitchedOff;
    update();
  }
  if (spares == 0 || file_->resizes() != suspended_resizes_) suspended_size_ = file_->size();
  suspended_resizes_ = file_->resizes();
  if (spares > 0) return;
  mapped_writer_.reset();
  file_->unlock();
  file_->release();
}

bool OutputFile::resume() {
  using enum WriterInfo::State;
  const auto [identity, size] = identity_and_size_of(file_->path());
  if (identity != file_->identity()) return false;
  if (writer_.state == SwitchedOff && place_ == InfoPlace::InHeader && size != suspended_size_)
    return false;
  was_resumed_ = true;
  if (set_state_quickly(SwitchedOff, Tracing)) return true;
  if (!is_intact()) return false;
  if (writer_.state != SwitchedOff) return true;
  if (spares == 0) file_->lock();
  writer_.state = Tracing;
  write_writer(*file_, place_, writer_);
  return true;
}

void OutputFile::note_exit(int status) {
  writer_.state = WriterInfo::State::Exited;
  writer_.status = static_cast<uint8_t>(status);
  writer_.exited_ns = wall_time_ns();
  update();
}

void OutputFile::note_exec(bool is_under_way) {
  if (writer_.state == WriterInfo::State::Exited) return;
  writer_.state = is_under_way ? WriterInfo::State::SwitchedOff : WriterInfo::State::Tracing;
  update();
}

void OutputFile::note_training() {
  if (writer_.is(WriterInfo::kTrained)) return;
  writer_.flags |= WriterInfo::kTrained;
  update();
}

void OutputFile::become(const WriterInfo& writer) {
  const bool keeps_name = has_plain_name_ && writer.rank == writer_.rank;
  constexpr uint8_t kOfTheFile =
      WriterInfo::kLocks | WriterInfo::kAfterCleanRun | WriterInfo::kTrained;
  std::tie(writer_.rank, writer_.ranks, writer_.launch) =
      std::tie(writer.rank, writer.ranks, writer.launch);
  writer_.flags = (writer_.flags & kOfTheFile) | writer.flags;
  const fs::path from = file_->path();
  if (!is_intact()) return;
  if (!keeps_name && identity_of(from) == file_->identity()) {
    const fs::path plain = prepare_plain_name(/*tidies=*/false);
    const NameLock name_lock(plain);
    // A link may lead to another disk, to which an open file cannot be moved.
    has_plain_name_ =
        name_lock && plain.parent_path() == from.parent_path() && free_plain_name(plain);
    const fs::path to = has_plain_name_ ? plain : reserve_name_with_pid(writer_.pid, writer_.rank);
    fs::rename(from, to);
    file_->moved_to(to);
    writer_.name = hash_of(to.filename().native());
  }
  write_writer(*file_, place_, writer_);
}

fs::path OutputFile::save_copy() {
  // The copy is not called NAME.nan.trace, which a glob for the job's recordings would match.
  const auto copy_of = [](const fs::path& path) {
    return path.parent_path() / ("nan-" + path.filename().native());
  };
  if (writer_.is(WriterInfo::kWorker) &&
      std::ranges::count(FileNames(copy_of(names_.output())).list(), true,
                         &FileNames::Found::has_pid) >= std::ptrdiff_t{Workers::kMostFinished}) {
    throw std::runtime_error("the folder has many workers' copies already");
  }
  const fs::path path = copy_of(file_->path());
  if (!has_room_for(file_->size(), path.parent_path())) throw too_little_room_for(path);
  const NameLock name_lock(path);
  if (name_lock && holds_only_a_trace(path, place_)) set_aside(path, place_);
  OwnFile copy(path, O_WRONLY | O_CREAT | O_EXCL);
  std::string bytes(1 << 20, '\0');
  uint64_t done = 0;
  while (true) {
    const size_t count = file_->read_at(done, bytes.data(), bytes.size());
    if (count == 0) break;
    copy.write_at(done, bytes.data(), count);
    done += count;
  }
  // The copy's header is never updated, so mark it as finished now or it would look like a crash.
  WriterInfo finished = writer_;
  finished.state = WriterInfo::State::SwitchedOff;
  write_writer(copy, place_, finished);
  return path;
}

void OutputFile::require_room(size_t bytes) {
  const auto wanted = static_cast<int64_t>(bytes);
  if (unchecked_room_.fetch_sub(wanted) >= wanted) [[likely]]
    return;
  const std::lock_guard lock(process::mutex());
  const uint64_t size = file_->size() + bytes;
  const uint64_t allowed = share_of_disk().allowed;
  if (size > allowed) throw too_little_room_for(file_->path());
  // Other processes are filling the disk too.
  unchecked_room_ = static_cast<int64_t>(std::min<uint64_t>((allowed - size) / 16, 1 << 20));
}

uint64_t OutputFile::share_of(uint64_t keep) {
  if (writer_.is(WriterInfo::kWorker))
    return Workers(names_, writer_.parent, writer_.rank, file_->path()).make_room(keep);
  has_workers_ = has_workers_ || !Workers(names_, writer_.id, writer_.rank, file_->path()).empty();
  return has_workers_ ? keep / 2 : keep;
}

}  // namespace simple_trace::files
