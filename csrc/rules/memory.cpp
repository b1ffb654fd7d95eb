// The report of `memory`. It runs like a rule, but looks for no fault.

#include <algorithm>

#include "check/rule.h"
#include "report/json.h"
#include "report/value_text.h"

namespace simple_trace::rules {
namespace memory {
namespace {

using Usage = model::MemoryUsage;

constexpr size_t kMostLinesShown = 10;
constexpr int64_t kRisesOfGrowth = 10;
constexpr int64_t kFewestRisesOfGrowth = 3;  // in a short run

struct Growth {
  const Site* site;
  int64_t bytes_per_step;
};

struct DeviceUse {
  Symbol device;
  int64_t peak = 0;
  int64_t borrowed = 0;
  Call peak_at{};
  std::vector<Usage::Share> alive_at_peak{};
  std::vector<Growth> growth{};
  // The latest call that ran out of memory.
  std::optional<Call> failure{};
  int64_t bytes_at_failure = 0;
  std::vector<Usage::Share> alive_at_failure{};
};

// A share that was there before has no line that made it, so those of one module go together.
std::vector<Usage::Share> merged(const std::vector<Usage::Share>& shares) {
  std::vector<Usage::Share> kept;
  std::map<uint32_t, size_t> place_of_module;
  for (const Usage::Share& share : shares) {
    const size_t place =
        share.was_there
            ? place_of_module.try_emplace(share.site->module.id(), kept.size()).first->second
            : kept.size();
    if (place == kept.size()) {
      kept.push_back(share);
    } else {
      kept[place].bytes += share.bytes;
    }
  }
  std::ranges::stable_sort(kept, std::greater(), &Usage::Share::bytes);
  return kept;
}

std::string line_text(const Site& site) {
  return site.file.empty() ? "an unknown line" : lines_text(site);
}

void add_shares(Finding& finding, const std::vector<Usage::Share>& shares, bool all) {
  const size_t shown = all ? shares.size() : std::min(shares.size(), kMostLinesShown);
  for (const auto& [site, was_there, bytes] : std::span(shares).first(shown)) {
    finding.add_heading(
        fmt::format("{:>10}  {}{}{}", bytes_text(bytes),
                    was_there ? "made before the trace, or by no op" : line_text(*site),
                    site->module.empty() ? "" : "  ", site->module.text()));
  }
  int64_t rest = 0;
  for (const Usage::Share& share : std::span(shares).subspan(shown)) rest += share.bytes;
  if (rest > 0)
    finding.add_heading(
        fmt::format("{:>10}  from {} more", bytes_text(rest), shares.size() - shown));
}

Finding report_on(const DeviceUse& use, bool all) {
  Finding finding{.title = "Memory",
                  .message = fmt::format("The peak on {} is {}, at {}", use.device.text(),
                                         bytes_text(use.peak), op_title(use.peak_at)),
                  .certain = false,
                  .was_asked_for = true};
  add_location(finding, use.peak_at);
  if (use.borrowed > 0)
    finding.add("besides",
                bytes_text(use.borrowed) +
                    " that torch did not allocate, such as numpy's arrays and mapped files");
  finding.add_heading("Alive at the peak, by the line that made it");
  add_shares(finding, use.alive_at_peak, all);
  if (use.failure) {
    finding.add_heading(fmt::format("Alive when {} ran out of memory{}: {}",
                                    location_text(*use.failure->op, use.failure->where),
                                    step_text(use.failure->where, " in "),
                                    bytes_text(use.bytes_at_failure)));
    add_shares(finding, use.alive_at_failure, all);
  }
  if (!use.growth.empty()) finding.add_heading("Growing with each step");
  for (const auto& [site, bytes] :
       std::span(use.growth)
           .first(all ? use.growth.size() : std::min(use.growth.size(), kMostLinesShown)))
    finding.add_heading(fmt::format("{:>10}  {}", bytes_text(bytes), line_text(*site)));
  return finding;
}

Json line_json(const Site& site) {
  const auto number = [](int line) { return line != 0 ? Json(line) : Json(); };
  return {{"file", name_json(site.file)},
          {"line", number(site.line)},
          {"caller_file", name_json(site.caller_file)},
          {"caller_line", number(site.caller_line)}};
}

Json shares_json(const std::vector<Usage::Share>& shares) {
  Json json = Json::array();
  for (const auto& [site, was_there, bytes] : shares) {
    Json& share = json.emplace_back(line_json(was_there ? kUnknownSite : *site));
    share["module"] = name_json(site->module);
    share["bytes"] = bytes;
  }
  return json;
}

Json use_json(const DeviceUse& use) {
  Json json{{"device", use.device.text()},
            {"rank",
             use.peak_at.thread.rank != process::kNoRank ? Json(use.peak_at.thread.rank) : Json()},
            {"peak_bytes", use.peak},
            {"borrowed_bytes", use.borrowed},
            {"peak_at", call_json(use.peak_at, !use.peak_at.raised)},
            {"alive_at_peak", shares_json(use.alive_at_peak)},
            {"growth", Json::array()},
            {"out_of_memory", nullptr}};
  for (const auto& [site, bytes] : use.growth)
    json["growth"].emplace_back(line_json(*site))["bytes_per_step"] = bytes;
  if (use.failure) {
    json["out_of_memory"] = {{"at", call_json(*use.failure, true)},
                             {"bytes", use.bytes_at_failure},
                             {"alive", shares_json(use.alive_at_failure)}};
  }
  return json;
}

constexpr std::string_view kOpaqueTensors =
    "mkldnn tensors have no storage, so they count only in the call that makes them";

bool is_opaque(const Value& value) {
  return value.kind == Value::Kind::Tensor && value.tensor.form.text() == "mkldnn";
}

class Memory final : public Rule {
 public:
  explicit Memory(const Context& context) : Rule(context) {
    subscribe(events().call_ended, &Memory::follow_peaks);
    if (context.setup.is_live && !process::is_helper())
      subscribe(events().finished, &Memory::print);
  }

  std::any take_result() override {
    const model::Process& process = run().process;
    if (!process.details.scratch)
      run().coverage.skip(
          "what kernels allocate for themselves is counted only with the option memory");
    if (process.is_trimmed) run().coverage.skip("an earlier peak may have been higher");
    if (!run().memory().is_whole() && !process.exit.is_helper)
      run().coverage.lose(
          "too little of the recording is left to tell what was alive: raise keep=");
    std::vector<DeviceUse> uses = current_uses();
    // Each epoch has new workers, which matter only if they leak.
    if (process.exit.is_helper)
      std::erase_if(uses, [](const DeviceUse& use) { return use.growth.empty() && !use.failure; });
    return uses;
  }

  void add_result(std::any& result) override {
    std::ranges::move(std::any_cast<std::vector<DeviceUse>&>(result), std::back_inserter(uses_));
  }

  void check_job(const model::Job& /*job*/, Report& report) override {
    std::ranges::stable_sort(uses_, std::greater(), &DeviceUse::peak);
    Json& devices = report.extra_json["devices"] = Json::array();
    for (const DeviceUse& use : uses_) {
      report_always(report_on(use, context().setup.lists_all));
      devices.push_back(use_json(use));
    }
  }

 private:
  void follow_peaks(const Call& call, model::Owner /*owner*/) {
    if (std::ranges::any_of(call.results, is_opaque)) run().coverage.skip(kOpaqueTensors);
    // An op says more than the allocation inside it does.
    if (call.depth == 0 && std::exchange(has_nested_peak_, false)) {
      for (auto& [name, use] : current_) {
        if (use.peak_at.thread == call.thread && use.peak_at.index > call.index) use.peak_at = call;
        has_nested_peak_ |= use.peak_at.depth > 0;
      }
    }
    if (call.memory.empty() && !call.raised) return;
    for (const auto& [name, device] : run().memory().devices()) {
      DeviceUse& use = current_[name];
      if (device.peak > use.peak) std::tie(use.peak, use.peak_at) = std::pair(device.peak, call);
      has_nested_peak_ |= use.peak_at.depth > 0;
      if (!call.ran_out_of_memory() ||
          (name == "cpu") != (call.error.find("CPUAllocator") != std::string::npos))
        continue;
      use.failure = call;
      use.bytes_at_failure = device.bytes;
      use.alive_at_failure = merged(run().memory().shares(device.name, /*at_peak=*/false));
    }
    has_news_ = true;
  }

  void print() {
    if (!std::exchange(has_news_, false)) return;
    for (const DeviceUse& use : current_uses()) {
      Finding finding = report_on(use, /*all=*/false);
      for (std::string& line : unchecked_lines(run().coverage))
        finding.add_heading(std::move(line));
      report_always(std::move(finding));
    }
  }

  [[nodiscard]] std::vector<DeviceUse> current_uses() const {
    const Usage& memory = run().memory();
    const auto lines =
        memory.growing(std::clamp(memory.iterations(), kFewestRisesOfGrowth, kRisesOfGrowth));
    std::vector<DeviceUse> uses;
    for (const auto& [name, device] : memory.devices()) {
      if (device.peak == 0) continue;
      DeviceUse& use = uses.emplace_back(current_.at(name));
      std::tie(use.device, use.borrowed) = std::pair(device.name, device.borrowed_at_peak);
      use.alive_at_peak = merged(memory.shares(device.name, /*at_peak=*/true));
      for (const Usage::Line* line : lines) {
        if (line->device == device.name)
          use.growth.push_back({line->latest.where.site, line->bytes_per_iteration()});
      }
    }
    return uses;
  }

  std::map<std::string_view, DeviceUse> current_;
  std::vector<DeviceUse> uses_;  // of the job
  bool has_nested_peak_ = false;
  bool has_news_ = false;
};

}  // namespace
}  // namespace memory

extern constexpr RuleInfo kMemory{
    .name = "memory",
    .needs = {.details = {.where = true, .memory = true, .scratch = true},
              .kernel_insides = true,
              .peaks = true},
    .make = make<memory::Memory>,
    .without_where = "memory has no lines or steps",
    .spans_cells = true};

}  // namespace simple_trace::rules
