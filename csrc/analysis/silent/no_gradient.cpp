// An optimizer holds a parameter that shapes the loss, but the graph between the two is cut.

#include <spdlog/fmt/fmt.h>

#include "analysis/silent/cuts.h"

namespace simple_trace::analysis::silent {
namespace {

struct CutWording {
  std::string_view how;
  std::string_view fix;
};

constexpr std::string_view kUnlessMeant = "Unless that is meant, ";
// By Cuts::Kind.
constexpr CutWording kCutWordings[] = {
    {"torch.tensor copies the values without their graph",
     "Build the tensor with torch.stack or torch.cat, or use it as it is."},
    {"the values go through numpy or a list",
     "Compute this with torch's ops, or wrap it in a torch.autograd.Function."},
    {"a reentrant checkpoint builds no graph if none of its inputs requires a gradient",
     "Pass use_reentrant=False."},
    {"detach() cuts the graph", "remove the detach()."},
    {".data cuts the graph", "use the tensor itself."},
    {"gradients are switched off here", "move this out of no_grad()."},
    {"the value becomes a Python number", "use the tensor itself, without item() or float()."},
    {"the result here has no derivative",
     "use a soft choice such as softmax, or a straight-through estimator."},
    {"the graph is cut inside compiled code", "run without torch.compile to find the line."},
};

// It costs nothing until a step has found a parameter without a gradient.
class NoGradient final : public Rule {
 public:
  explicit NoGradient(Run& run) : Rule(run), cuts_(run.training) {}

  void forget(uint64_t storage) override { cuts_.forget(storage); }

  void sighted(const Sighting& sighting, flow::Parameter* /*parameter*/) override {
    if (sighting.kind == Sighting::Kind::Graph) cuts_.note_graph(sighting);
  }

  void ran_forward(const Call& call) override {
    if (open_suspects_ == 0) return;
    cuts_.add(call, [this](const TensorInfo& tensor) -> std::optional<size_t> {
      const flow::Parameter* parameter = training().parameter_of(tensor);
      const auto found = parameter != nullptr ? places_.find(parameter->serial) : places_.end();
      return found != places_.end() && suspects_[found->second].is_open
                 ? std::optional(found->second)
                 : std::nullopt;
    });
  }

  void backward_begins(std::span<const flow::Loss> losses) override {
    for (const flow::Loss& loss : losses) {
      for (const Cuts::Cut* cut : cuts_.behind(loss.call.arguments[0])) {
        for (size_t i = 0; i < suspects_.size(); ++i) {
          Suspect& suspect = suspects_[i];
          // If a program cuts one way on purpose, it may mean the others too.
          if (cut->sources[i] && !cut->is_in_doubt &&
              (suspect.cut == nullptr || cut->kind > suspect.cut->kind))
            suspect.cut = cut;
          suspect.has_reached |= cut->sources[i] && !cut->is_in_doubt;
        }
        backward_ = loss.call.head();
      }
    }
  }

  void stepped(const Sighting& /*step*/, std::span<const flow::Held> all) override {
    bool is_due = false;
    for (const flow::Held& held : all) {
      const flow::Parameter& parameter = *held.parameter;
      const auto place = places_.find(parameter.serial);
      const bool is_starved = held.seen.has(Sighting::kTrainable) &&
                              !held.seen.has(Sighting::kHasGradient) && parameter.gradients == 0;
      if (place != places_.end()) {
        Suspect& suspect = suspects_[place->second];
        if (!is_starved) close(suspect);
        if (suspect.is_open && std::exchange(suspect.has_reached, false))
          is_due |= ++suspect.passes == kTimesToBelieve || suspect.passes == kPatience;
      } else if (is_starved && parameter.gradient_serial == 0 &&
                 suspects_.size() < Cuts::kMostSources) {
        places_[parameter.serial] = suspects_.size();
        suspects_.push_back({held.parameter, parameter.writes + parameter.changes});
        ++open_suspects_;
      }
    }
    if (is_due) judge(/*at_end=*/false);
  }

  void finish() override { judge(/*at_end=*/true); }

 private:
  struct Suspect {
    std::weak_ptr<const flow::Parameter> parameter;
    uint64_t updates;  // so far
    const Cuts::Cut* cut = nullptr;
    int passes = 1;  // the first made it a suspect
    bool has_reached = false;
    bool is_open = true;
  };

  void close(Suspect& suspect) {
    if (std::exchange(suspect.is_open, false) && --open_suspects_ == 0) cuts_.start_again();
  }

  void judge(bool at_end) {
    std::vector<std::pair<const Cuts::Cut*, std::vector<Symbol>>> by_cut;
    int passes = 0;
    for (Suspect& suspect : suspects_) {
      const auto parameter = suspect.parameter.lock();
      // Something else may be training it, as a moving average or an evolution strategy does.
      if (!parameter || parameter->gradients > 0 ||
          parameter->writes + parameter->changes != suspect.updates)
        close(suspect);
      if (!suspect.is_open || suspect.passes < kTimesToBelieve || suspect.cut->is_in_doubt)
        continue;
      if (!is_certain(*suspect.cut) && !at_end && suspect.passes < kPatience) continue;
      auto group =
          std::ranges::find(by_cut, suspect.cut, [](const auto& one) { return one.first; });
      if (group == by_cut.end()) group = by_cut.insert(group, {suspect.cut, {}});
      group->second.push_back(parameter->name);
      passes = std::max(passes, suspect.passes);
      close(suspect);
    }
    for (const auto& [cut, names] : by_cut) {
      const auto [how, fix] = kCutWordings[static_cast<size_t>(cut->kind)];
      Finding finding = finding_at(
          "no_gradient", is_certain(*cut),
          fmt::format("{} no gradient, because {}", parameters_then(names, "gets", "get"), how),
          cut->at);
      add_related(finding, "backward", backward_);
      finding.add(
          "figures",
          fmt::format(
              "the values shaped the loss in {} steps, and the optimizer never found a gradient",
              passes));
      add_parameters(finding, names);
      finding.add("fix", fmt::format("{}{}", is_certain(*cut) ? "" : kUnlessMeant, fix));
      run().report(std::move(finding));
    }
  }

  static bool is_certain(const Cuts::Cut& cut) { return cut.kind <= Cuts::Kind::Checkpoint; }

  Cuts cuts_;
  std::vector<Suspect> suspects_;
  std::unordered_map<uint64_t, size_t> places_;  // by serial
  size_t open_suspects_ = 0;
  Call backward_;
};

}  // namespace

std::unique_ptr<Rule> make_no_gradient(Run& run) {
  return std::make_unique<NoGradient>(run);
}

}  // namespace simple_trace::analysis::silent
