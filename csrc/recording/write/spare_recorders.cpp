#include "recording/write/spare_recorders.h"

#include <algorithm>
#include <mutex>

#include "base/lasting.h"

namespace simple_trace::recording {
namespace {

// Each holds a mapping and keeps a descriptor open.
constexpr size_t kMostSpares = 64;
// Each also holds a slot that `keep` cannot use again.
constexpr int kMostSparesWhenKeeping = 8;

using Spares = std::vector<std::unique_ptr<Recorder>>;  // oldest first

Spares& spares() {
  return lasting([] { return Spares(); });
}

std::unique_ptr<Recorder> take_spare(Spares::iterator position) {
  std::unique_ptr<Recorder> recorder = std::move(*position);
  spares().erase(position);
  --recorder->file().claim().spares;
  return recorder;
}

void close_spare(Spares::iterator position) {
  std::unique_ptr<Recorder> recorder = take_spare(position);
  const auto claim = recorder->file().claim().shared_from_this();
  const bool rests = claim->users == 0 && !recorder->is_inherited();
  recorder = nullptr;
  try {
    if (rests) claim->rest();  // closing has changed the file's size
  } catch (const std::exception&) {
    claim->abandon();
  }
}

Spares::iterator oldest_spare_of(const files::Claim& claim) {
  return std::ranges::find(spares(), &claim,
                           [](const auto& spare) { return &spare->file().claim(); });
}

void give_back(std::unique_ptr<Recorder> recorder) {
  const std::lock_guard lock(process::mutex());
  files::Claim& claim = recorder->file().claim();
  if (!claim.was_opened_before() || !recorder->can_carry_on()) return recorder.reset();
  if (recorder->file().keep() != 0 && claim.spares >= kMostSparesWhenKeeping)
    close_spare(oldest_spare_of(claim));
  if (spares().size() == kMostSpares) close_spare(spares().begin());
  ++claim.spares;
  spares().push_back(std::move(recorder));
}

}  // namespace

std::shared_ptr<Recorder> borrow_recorder(const std::shared_ptr<BlockFile>& file,
                                          std::shared_ptr<files::Claim> use, const ThreadId& thread,
                                          const Details& details,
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

void close_spare_recorders(const files::Claim* claim) {
  while (claim != nullptr ? claim->spares > 0 : !spares().empty())
    close_spare(claim != nullptr ? oldest_spare_of(*claim) : spares().begin());
}

}  // namespace simple_trace::recording
