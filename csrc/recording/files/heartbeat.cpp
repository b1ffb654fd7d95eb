#include "recording/files/heartbeat.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/clock.h"
#include "base/fault_guard.h"

namespace simple_trace::files {
namespace {

constexpr std::chrono::milliseconds kHeartbeatPeriod{250};

struct FaultFile {
  std::atomic<int> descriptor{-1};
  std::atomic<uint64_t> writer{0};
  std::atomic<int> pid{0};
};
// By descriptor. Threads with guards of their own may be writing several recordings at once.
std::array<FaultFile, 128> fault_files;

void note_fault_in(const FaultFile& file, int signal) {
  const int descriptor = file.descriptor;
  const Heartbeat heartbeat{.faulted = file.writer, .signal = signal, .tid = process::tid()};
  // The descriptor may have become the program's since, but then its file lacks our random id.
  uint64_t id = 0;
  if (getpid() != file.pid ||
      pread(descriptor, &id, sizeof(id), WriterInfo::kOffset + offsetof(WriterInfo, id)) !=
          sizeof(id) ||
      id != heartbeat.faulted) {
    return;
  }
  constexpr size_t kStart = offsetof(Heartbeat, faulted);
  [[maybe_unused]] const auto written =
      pwrite(descriptor, reinterpret_cast<const char*>(&heartbeat) + kStart,
             sizeof(heartbeat) - kStart, Heartbeat::kOffset + kStart);
}

void note_fault(int signal, bool /*is_fatal*/) {
  for (const FaultFile& file : fault_files) {
    if (file.descriptor >= 0) note_fault_in(file, signal);
  }
}

bool beat(const std::weak_ptr<OutputFile>& watched) {
  const std::lock_guard lock(process::mutex());
  const std::shared_ptr<OutputFile> output_file = watched.lock();
  if (!output_file) return false;
  if (output_file->users == 0) return output_file->has_heartbeat = false;
  try {
    if (output_file->writer().state == WriterInfo::State::Exited || !output_file->is_intact())
      return false;
    const int64_t alive_ns = now_ns();
    output_file->file().write_at(Heartbeat::kOffset, &alive_ns, sizeof(alive_ns));
    return true;
  } catch (const std::system_error&) {
    return false;  // the next call that is recorded will report it
  }
}

}  // namespace

Heartbeat read_heartbeat(const std::filesystem::path& path, const WriterInfo& writer) {
  Heartbeat heartbeat;
  try {
    OwnFile(path, O_RDONLY).read_at(Heartbeat::kOffset, &heartbeat, sizeof(heartbeat));
  } catch (const std::system_error&) {
    return {};
  }
  // A worker may have taken the file over from one that crashed.
  return heartbeat.faulted == writer.id ? heartbeat : Heartbeat{.alive_ns = heartbeat.alive_ns};
}

void note_faults_in(OutputFile& output_file) {
  const int descriptor = output_file.file().descriptor();
  FaultFile& file = fault_files[descriptor % fault_files.size()];
  file.descriptor = descriptor;
  file.writer = output_file.writer().id;
  file.pid = output_file.writer().pid;
  watch_faults(FaultWatcher::Recordings, note_fault);
}

void start_heartbeat(OutputFile& output_file) {
  if (output_file.has_heartbeat.exchange(true)) return;
  // The thread inherits this mask, so the program's signals never go to it.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread([watched = output_file.weak_from_this()] {
      while (beat(watched)) std::this_thread::sleep_for(kHeartbeatPeriod);
    }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): waits are then untimed
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace simple_trace::files
