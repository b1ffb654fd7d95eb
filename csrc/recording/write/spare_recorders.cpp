#include "recording/write/spare_recorders.h"

#include <algorithm>
#include <mutex>

#include "base/leaked_singleton.h"

namespace simple_trace::recording {
namespace {

// Each holds a mapping and keeps a descriptor open.
constexpr size_t kMostSpares = 64;
// Each also holds a slot that `keep` cannot use again.
constexpr int kMostSparesWhenKeeping = 8;

using Spares = std::vector<std::unique_ptr<Recorder>>;  // oldest first

Spares& spares() {
  return leaked_singleton([] { return Spares(); });
}

std::unique_ptr<Recorder> take_spare(Spares::iterator position) {
  std::unique_ptr<Recorder> recorder = std::move(*position);
  spares().erase(position);
  --recorder->file().output_file().spares;
  return recorder;
}

void close_spare(Spares::iterator position) {
  std::unique_ptr<Recorder> recorder = take_spare(position);
  const auto output_file = recorder->file().output_file().shared_from_this();
  const bool suspends = output_file->users == 0 && !recorder->is_inherited();
  recorder = nullptr;
  try {
    if (suspends) output_file->suspend();  // closing has changed the file's size
  } catch (const std::exception&) {
    output_file->abandon();
  }
}

Spares::iterator oldest_spare_of(const files::OutputFile& output_file) {
  return std::ranges::find(spares(), &output_file,
                           [](const auto& spare) { return &spare->file().output_file(); });
}

void give_back(std::unique_ptr<Recorder> recorder) {
  const std::lock_guard lock(process::mutex());
  files::OutputFile& output_file = recorder->file().output_file();
  if (!output_file.was_opened_before() || !recorder->is_reusable()) return recorder.reset();
  if (recorder->file().keep() != 0 && output_file.spares >= kMostSparesWhenKeeping)
    close_spare(oldest_spare_of(output_file));
  if (spares().size() == kMostSpares) close_spare(spares().begin());
  ++output_file.spares;
  spares().push_back(std::move(recorder));
}

}  // namespace

std::shared_ptr<Recorder> borrow_recorder(const std::shared_ptr<BlockFile>& file,
                                          std::shared_ptr<files::OutputFile> use,
                                          const ThreadId& thread, const Details& details,
                                          const std::vector<std::string>& ignored_lines) {
  // The newest is taken, so that a quiet server fills one block after another.
  const auto found = std::find_if(spares().rbegin(), spares().rend(), [&](const auto& spare) {
    return spare->suits(*file, thread, details, ignored_lines);
  });
  std::unique_ptr<Recorder> recorder =
      found != spares().rend() ? take_spare(std::prev(found.base()))
                               : std::make_unique<Recorder>(file, thread, details, ignored_lines);
  recorder->serve(thread);
  return {recorder.release(), [use = std::move(use)](Recorder* done) mutable {
            give_back(std::unique_ptr<Recorder>(done));
            use = nullptr;  // a weak pointer may keep this function for longer
          }};
}

void close_spare_recorders(const files::OutputFile* output_file) {
  while (output_file != nullptr ? output_file->spares > 0 : !spares().empty())
    close_spare(output_file != nullptr ? oldest_spare_of(*output_file) : spares().begin());
}

}  // namespace simple_trace::recording
