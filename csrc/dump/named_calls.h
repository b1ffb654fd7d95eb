#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dump/dump_folder.h"
#include "event/consumer.h"

namespace simple_trace::dump {

// The canonical spelling of a call's index as reports print it. Throws std::invalid_argument.
std::string read_call_index(std::string_view typed);

// Notes that this process is to meet these values of an option, such as `at`.
void expect_calls(std::string_view option, const std::vector<std::string>& indexes);
// One complaint for each that it has not met. It leaves out those of workers.
std::vector<std::string> take_unmet_calls();

// Serves `at=` and `stop=INDEX` on one thread.
class NamedCalls final : public Consumer {
 public:
  NamedCalls(const ThreadId& thread, const Options& options, std::shared_ptr<DumpStore> dump_store,
             std::shared_ptr<const DumpFolder> folder);

  void call_into(const Call& call) override;
  void step_out(const Call& call) override;
  std::optional<std::string> take_stop(const ThreadId& /*thread*/) override {
    return std::exchange(stop_, std::nullopt);
  }

 private:
  // A dump is written before its op runs, in case that crashes.
  struct Running {
    uint64_t index;
    std::filesystem::path subfolder;
    DumpRequest request;
    std::string report;
  };

  void save(const Call& call);

  std::vector<uint64_t> to_save_;
  std::vector<uint64_t> to_stop_at_;
  std::shared_ptr<DumpStore> dump_store_;
  std::shared_ptr<const DumpFolder> folder_;
  std::vector<Running> running_;
  std::optional<std::string> stop_;
};

}  // namespace simple_trace::dump
