#include "page/plots.h"

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "model/operands.h"

namespace simple_trace::page {
namespace {

using recording::ReadEvent;

constexpr size_t kMostUnheld = 5000;

bool stays_in_first_step(const std::filesystem::path& path) {
  recording::Reader ends(
      path, {.wants_values = [](const Op& /*op*/) { return false; }, .only_ends = true});
  while (const ReadEvent* event = ends.next()) {
    if (event->call->where.step > 0) return false;
  }
  return true;
}

std::string row_name(const model::Parameter& parameter) {
  return parameter.name.empty() ? fmt::format("(unnamed, size {})", parameter.span.elements)
                                : std::string(parameter.name.text());
}

}  // namespace

Plots::Plots(const recording::Reader& reader)
    : usage_(reader.trimmed()), counts_passes_(stays_in_first_step(reader.path())) {
  training_.add_observer(*this);
}

void Plots::add(const ReadEvent& event) {
  const Call& call = *event.call;
  if (event.kind == ReadEvent::Kind::TrainingEvent) return training_.add(*event.training_event);
  if (event.kind == ReadEvent::Kind::CallInto) {
    if (!counts_passes_) step_ = call.where.step;
    // A pass begins with the first op of a module after a backward pass.
    if (counts_passes_ && call.where.phase == Phase::Forward && !call.where.site->module.empty()) {
      training_.finish();
      step_ = passes_;
    }
    training_.begin(call);
  } else if (event.kind == ReadEvent::Kind::StepOut) {
    training_.end(call);
    add_memory(call);
    add_activation(call);
  }
}

void Plots::add_activation(const Call& call) {
  const Symbol module = call.where.site->module;
  if (call.depth > 0 || call.op->is(Op::kView | Op::kAllocation) ||
      call.where.phase != Phase::Forward || module.empty())
    return;
  const auto* result = std::ranges::find_if(call.results, [](const Value& value) {
    return value.kind == Value::Kind::Tensor && value.tensor.stats.summary &&
           model::is_floating_point(value.tensor);
  });
  if (result == call.results.end()) return;
  const stats::Summary& summary = *result->tensor.stats.summary;
  // -Inf alone is mostly a mask, and some devices cannot work out every norm.
  if (summary.nan > 0 || summary.posinf > 0)
    return activations_.add(module.id(), module.text(), step_, HUGE_VAL);
  if (!std::isnan(summary.norm)) activations_.add(module.id(), module.text(), step_, summary.norm);
}

void Plots::add_memory(const Call& call) {
  usage_.add(call);
  if (call.memory.empty() || !usage_.is_whole()) return;
  for (const auto& [name, device] : usage_.devices())
    memory_.add(device.name.id(), name, step_, static_cast<double>(device.bytes));
}

void Plots::backward_begins(std::span<const model::Loss> losses) {
  if (counts_passes_) step_ = passes_++;
  for (const model::Loss& loss : losses) {
    const Site& site = *loss.call.where.site;
    const bool has_caller = !site.caller_file.empty();
    const std::filesystem::path file((has_caller ? site.caller_file : site.file).text());
    const stats::Summary* stats = training_.stats_of(loss.call.arguments[0].tensor);
    if (stats == nullptr) continue;
    losses_.add(
        site.id,
        fmt::format("{}:{}", file.filename().native(), has_caller ? site.caller_line : site.line),
        step_, loss.value.value_or(HUGE_VAL));
  }
}

void Plots::add_gradient(const Parameter& parameter) {
  if (parameter.gradient_norm && !std::isnan(*parameter.gradient_norm))
    gradients_.add(parameter.serial, row_name(parameter), step_, *parameter.gradient_norm);
}

void Plots::gradient_arrived(Parameter& parameter, const TrainingEvent& /*seen*/,
                             bool /*accumulated*/) {
  // An input that requires a gradient is a new tensor in each pass.
  if (parameter.name.empty() && parameter.optimizer == 0) return;
  if (parameter.optimizer == 0 && unheld_.size() < kMostUnheld)
    unheld_[parameter.serial] = parameter.name;
  add_gradient(parameter);
}

void Plots::stepped(const TrainingEvent& step, std::span<const model::Held> all) {
  if (!counts_passes_) step_ = step.at.where.step;
  for (const model::Held& held : all) {
    const Parameter& parameter = *held.parameter;
    unheld_.erase(parameter.serial);
    if (parameter.use.op == nullptr) held_names_.insert(parameter.name.text());
    if (held.has_gradient()) add_gradient(parameter);
  }
}

void Plots::sighted(const TrainingEvent& training_event, Parameter* parameter) {
  // A tensor of zeros has no relative update.
  if (training_event.kind != TrainingEvent::Kind::Moved || parameter == nullptr ||
      training_event.size == 0)
    return;
  updates_.add(parameter->serial, row_name(*parameter),
               counts_passes_ ? step_ : training_event.at.where.step,
               training_event.moved / training_event.size);
}

nlohmann::ordered_json Plots::json() {
  training_.finish();
  // FSDP computes with a gathered copy of each shard that it trains.
  std::set<uint64_t> copies;
  for (const auto& [serial, name] : unheld_) {
    if (held_names_.contains(name.text())) copies.insert(serial);
  }
  return {{"unit", counts_passes_ && passes_ > 1 ? "backward pass" : "step"},
          {"losses", losses_.json()},
          {"memory", memory_.json()},
          {"activations", activations_.json()},
          {"gradients", gradients_.json(copies, /*sorts_by_key=*/true)},
          {"updates", updates_.json({}, /*sorts_by_key=*/true)}};
}

}  // namespace simple_trace::page
