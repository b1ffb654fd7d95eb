#include "recording/read/process_exit.h"

#include "base/clock.h"
#include "recording/files/heartbeat.h"

namespace simple_trace::recording {

ProcessExit ProcessExit::of(const files::WrittenFile& file) {
  using files::WriterInfo;
  // It may have exited since its header was read. Format 1 has no such header.
  const auto latest = files::read_writer(file.path, files::InfoPlace::InHeader);
  const WriterInfo& writer = latest ? *latest : file.writer;
  const auto heartbeat = latest ? files::read_heartbeat(file.path, writer) : files::Heartbeat{};
  ProcessExit exit{.thread = {writer.pid, heartbeat.tid, writer.rank},
                   .alive_ns = std::max<int64_t>(0, heartbeat.alive_ns),
                   .is_helper = writer.is(WriterInfo::kWorker)};
  if (writer.state == WriterInfo::State::Exited) {
    exit.kind = Kind::Exited;
    exit.number = writer.status;
  } else if (writer.state != WriterInfo::State::Tracing) {
    exit.kind = Kind::Untraced;
  } else if (file.liveness == files::Liveness::Alive) {
    exit.kind = Kind::Running;
    exit.alive_ns = now_ns();
  } else if (heartbeat.signal != 0) {
    exit.kind = Kind::Crashed;
    exit.number = heartbeat.signal;
  } else {
    const bool is_gone = file.liveness == files::Liveness::Gone && writer.named(file.path);
    exit.kind = is_gone ? Kind::Killed : Kind::Unseen;
  }
  return exit;
}

}  // namespace simple_trace::recording
