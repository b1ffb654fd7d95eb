#include "dump/offers.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/mailbox.h"
#include "base/own_file.h"
#include "base/text.h"
#include "report/json.h"

namespace simple_trace::dump {
namespace {

constexpr size_t kMostOffers = 16;
constexpr uint64_t kMostOfferedBytes = 64 << 20;
constexpr size_t kMaxErrorLength = 200;

struct Offer {
  CallId call;
  std::unique_ptr<OwnFile> file;  // null if only the call is known
  uint64_t size = 0;
};

// Oldest first. Use it under process::mutex().
std::deque<Offer>& own_offers() {
  return process::per_process([] { return std::deque<Offer>(); });
}

// Adds what the parent needs to read the file to `notice`.
void write_to_memory(const DumpFiles& dump_files, Offer& offer, Json& notice) {
  const int made = memfd_create("simple-trace", MFD_CLOEXEC);
  const std::shared_ptr<void> closer(nullptr, [made](void* /*none*/) { close(made); });
  offer.file = std::make_unique<OwnFile>(fmt::format("/proc/self/fd/{}", made), O_RDWR);
  Json files = Json::array();
  for (const DumpFiles::File& file : dump_files.files) {
    const uint64_t start = offer.size;
    file.write([&](std::string_view bytes) {
      offer.file->write_at(offer.size, bytes.data(), bytes.size());
      offer.size += bytes.size();
    });
    files.push_back({file.name, start, offer.size - start});
  }
  notice["dump"] = {{"descriptor", offer.file->descriptor()},
                    {"identity", offer.file->identity()},
                    {"files", std::move(files)},
                    {"remarks", dump_files.remarks},
                    {"lacks_arguments", dump_files.lacks_arguments},
                    {"second_run_helps", dump_files.second_run_helps}};
}

std::shared_ptr<const DumpFiles> dump_files_in(const Json& notice) {
  if (!notice.contains("dump")) return nullptr;
  const Json& told = notice["dump"];
  const std::string path =
      fmt::format("/proc/{}/fd/{}", notice["pid"].get<int>(), told["descriptor"].get<int>());
  if (identity_of(path) != told["identity"]) return nullptr;
  try {
    const auto source = std::make_shared<OwnFile>(path, O_RDONLY | O_NONBLOCK);
    if (source->identity() != told["identity"]) return nullptr;
    DumpFiles dump_files{{}, told["remarks"], told["lacks_arguments"], told["second_run_helps"]};
    for (const Json& file : told["files"]) {
      const auto write = [source, start = file[1].get<uint64_t>(),
                          size = file[2].get<uint64_t>()](const DumpFiles::Sink& sink) {
        std::string bytes(size, '\0');
        source->read_at(start, bytes.data(), size);
        sink(bytes);
      };
      dump_files.files.push_back({file[0], file[2], write});
    }
    return std::make_shared<DumpFiles>(std::move(dump_files));
  } catch (const std::system_error&) {
    return nullptr;  // the worker has just exited
  }
}

std::vector<Json> notices() {
  std::vector<Json> all;
  for (const std::string& message : mailbox::read(mailbox::Topic::Offer))
    all.push_back(Json::parse(message));
  return all;
}

CallId call_in(const Json& notice) {
  const Symbol name(notice["thread"].get<std::string>());
  return {{notice["pid"], notice["tid"], process::rank(), name}, notice["index"]};
}

}  // namespace

void offer(const DumpHandle& handle, std::string_view error) {
  const CallId& call = handle.call;
  std::unique_lock lock(process::mutex());
  if (std::ranges::count(own_offers(), call, &Offer::call) > 0) return;
  lock.unlock();
  Json notice{{"pid", call.thread.pid},
              {"tid", call.thread.tid},
              {"thread", call.thread.name.text()},
              {"index", call.index},
              {"op", handle.op->name.text()},
              {"error", prefix(error, kMaxErrorLength)}};
  Offer made{call};
  try {
    const auto dump_files = handle.dump_files.lock();
    if (dump_files && dump_files->size() <= kMostOfferedBytes / 2)
      write_to_memory(*dump_files, made, notice);
  } catch (const std::exception&) {
    made = {call};  // the parent will advise a second run
  }
  mailbox::post(mailbox::Topic::Offer, json_text(notice));

  lock.lock();
  std::deque<Offer>& offers = own_offers();
  offers.push_back(std::move(made));
  uint64_t bytes = 0;
  for (const Offer& one : offers) bytes += one.size;
  for (; offers.size() > kMostOffers || bytes > kMostOfferedBytes; offers.pop_front())
    bytes -= offers.front().size;
}

std::shared_ptr<const DumpFiles> offered_for(const CallId& call) {
  for (const Json& notice : notices()) {
    if (notice["pid"] == call.thread.pid && notice["tid"] == call.thread.tid &&
        notice["index"] == call.index) {
      return dump_files_in(notice);
    }
  }
  return nullptr;
}

std::optional<DumpRequest> offered_for(const ExceptionEvent& exception) {
  // Workers run ahead of their parent, which meets the oldest of their errors first.
  std::optional<DumpRequest> found;
  for (const Json& notice : notices()) {
    const std::string error = notice["error"];
    if (error.empty() || !exception.says(error)) continue;
    if (found) {
      found->doubt = "other calls in workers raised the same error; this is the earliest";
      break;
    }
    const Op& op = Op::intern(Symbol(notice["op"].get<std::string>()), {}, 0);
    found = {.handle = {&op, call_in(notice)}, .files = dump_files_in(notice), .errors = {error}};
  }
  return found;
}

}  // namespace simple_trace::dump
