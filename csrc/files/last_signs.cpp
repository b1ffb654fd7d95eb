#include "files/last_signs.h"

#include <fcntl.h>
#include <unistd.h>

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

std::atomic<int> noting_descriptor{-1};
std::atomic<uint64_t> noting_writer{0};
std::atomic<int> noting_pid{0};

void note_fault(int signal) {
  const int descriptor = noting_descriptor;
  const LastSigns signs{.faulted = noting_writer, .signal = signal, .tid = gettid()};
  // The descriptor may have become the program's since, but then its file lacks our random id.
  uint64_t id = 0;
  if (getpid() != noting_pid ||
      pread(descriptor, &id, sizeof(id), Writer::kOffset + offsetof(Writer, id)) != sizeof(id) ||
      id != signs.faulted) {
    return;
  }
  constexpr size_t kStart = offsetof(LastSigns, faulted);
  [[maybe_unused]] const auto written =
      pwrite(descriptor, reinterpret_cast<const char*>(&signs) + kStart, sizeof(signs) - kStart,
             LastSigns::kOffset + kStart);
}

bool beat(const std::weak_ptr<Claim>& watched) {
  const std::lock_guard lock(process::mutex());
  const std::shared_ptr<Claim> claim = watched.lock();
  try {
    if (!claim || claim->writer().state == Writer::State::Exited || !claim->is_intact())
      return false;
    const int64_t alive_ns = now_ns();
    claim->file().write_at(LastSigns::kOffset, &alive_ns, sizeof(alive_ns));
    return true;
  } catch (const std::system_error&) {
    return false;  // the next call that is recorded will report it
  }
}

}  // namespace

LastSigns read_last_signs(const std::filesystem::path& path, const Writer& writer) {
  LastSigns signs;
  try {
    OwnFile(path, O_RDONLY).read_at(LastSigns::kOffset, &signs, sizeof(signs));
  } catch (const std::system_error&) {
    return {};
  }
  // A worker may have taken the file over from one that crashed.
  return signs.faulted == writer.id ? signs : LastSigns{.alive_ns = signs.alive_ns};
}

void note_faults_in(Claim& claim) {
  noting_descriptor = claim.file().descriptor();
  noting_writer = claim.writer().id;
  noting_pid = claim.writer().pid;
  on_programs_fault = note_fault;
  FaultGuard().arm({SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL});
}

void start_heartbeat(std::weak_ptr<Claim> claim) {
  // The thread inherits this mask, so the program's signals never go to it.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread([claim = std::move(claim)] {
      while (beat(claim)) std::this_thread::sleep_for(kHeartbeatPeriod);
    }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): waits are then untimed
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace simple_trace::files
