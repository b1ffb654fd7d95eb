#include "recording/read/fate.h"

#include "base/clock.h"
#include "files/last_signs.h"

namespace simple_trace::recording {

Fate Fate::of(const files::WrittenFile& file) {
  using files::Writer;
  // It may have exited since its header was read. Format 1 has no such header.
  const auto latest = files::read_writer(file.path, files::Kept::InHeader);
  const Writer& writer = latest ? *latest : file.writer;
  const auto signs = latest ? files::read_last_signs(file.path, writer) : files::LastSigns{};
  Fate fate{.thread = {writer.pid, signs.tid, writer.rank},
            .alive_ns = std::max<int64_t>(0, signs.alive_ns),
            .is_helper = writer.is(Writer::kWorker)};
  if (writer.state == Writer::State::Exited) {
    fate.kind = Kind::Exited;
    fate.number = writer.status;
  } else if (writer.state != Writer::State::Tracing) {
    fate.kind = Kind::Untraced;
  } else if (file.life == files::Life::Alive) {
    fate.kind = Kind::Running;
    fate.alive_ns = now_ns();
  } else if (signs.signal != 0) {
    fate.kind = Kind::Crashed;
    fate.number = signs.signal;
  } else {
    const bool is_gone = file.life == files::Life::Gone && writer.named(file.path);
    fate.kind = is_gone ? Kind::Killed : Kind::Unseen;
  }
  return fate;
}

}  // namespace simple_trace::recording
