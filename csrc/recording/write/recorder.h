#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "event/call.h"
#include "event/consumer.h"
#include "recording/write/block_encoder.h"
#include "recording/write/block_file.h"

namespace simple_trace::recording {

// Writes the events of one thread at a time as a stream of blocks. A call must stay in place until
// it steps out.
class Recorder final : public Consumer {
 public:
  Recorder(std::shared_ptr<BlockFile> file, const ThreadId& thread, const Details& details,
           std::vector<std::string> ignored_lines = {});
  ~Recorder() override;

  void call_into(const Call& call) override;
  void step_out(const Call& call) override;
  // A quicker way for calls without statistics or memory, in a recording with shapes and locations.
  // These return false if the values must be described and given again. `arguments` must stay in
  // place too, and may be used to describe the call later.
  bool call_into(Call& call, const Digest& arguments, bool is_described);
  bool step_out(const Call& call, const Digest& results, bool is_described);
  void note_exception(const ExceptionEvent& exception) override;
  void note_training_event(const TrainingEvent& event) override;
  bool take_live_storages(std::span<const uint64_t> sorted_storages) override;
  void flush() override;
  void end_thread() override;

  // For spare_recorders.h.
  [[nodiscard]] BlockFile& file() const { return *file_; }
  [[nodiscard]] bool is_inherited() const { return forks_ != process::forks; }
  [[nodiscard]] bool is_reusable() const;
  [[nodiscard]] bool suits(const BlockFile& file, const ThreadId& thread, const Details& details,
                           const std::vector<std::string>& ignored_lines) const;
  // The calls from now on are those of this thread.
  void serve(const ThreadId& thread);

 private:
  struct OpenCall {
    const Call* call;
    // Unless it is described already, where its arguments go and what they can be made from.
    Values* undescribed = nullptr;
    const Digest* digest = nullptr;
    uint32_t signature = 0;
  };

  void note_call(const Call& call);
  void note_step_out(const Call& call);
  void end_call();
  // Appends what `encode` produces, running it again in a new block if this one is full.
  template <class Encode>
  void write(const Encode& encode);
  bool start_block(bool whole_slot);
  void note_overflow();
  void write_stats(const Values& values, bool of_result);
  void write_rows(const stats::TensorStats& stats);
  void write_freed(std::vector<uint64_t> storages);
  // Writes the statistics that have arrived. It waits for more at the end, or if too many are late.
  void collect(stats::Wait how);
  std::unique_lock<std::mutex> lock_if_flushable();

  std::shared_ptr<BlockFile> file_;
  BlockHeader next_header_;
  ThreadId thread_;
  BlockFile::Block block_;
  BlockEncoder encoder_;
  std::vector<std::string> ignored_lines_;
  std::vector<OpenCall> open_calls_;
  int64_t last_time_ns_ = 0;  // of a call
  int64_t now_ns_ = 0;
  uint32_t forks_ = process::forks;
  bool trains_ = false;
  bool has_lost_calls_ = false;

  bool has_stats_;
  std::mutex mutex_;  // never take it while holding process::mutex()
  std::deque<std::shared_ptr<const PendingStats>> pending_;
  uint64_t tickets_ = 0;
};

}  // namespace simple_trace::recording
