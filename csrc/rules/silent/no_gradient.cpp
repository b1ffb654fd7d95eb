// An optimizer holds a parameter that shapes the loss, but the graph between the two is cut.

#include <spdlog/fmt/fmt.h>

#include "rules/silent/cuts.h"

namespace simple_trace::analysis::silent {
namespace {

struct CutWording {
  std::string_view how;
  std::string_view fix;
};

constexpr size_t kMostSuspects = 50'000;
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
    {".data cuts the graph, at this line or before it", "use the tensor itself."},
    {"a new leaf tensor is made of the values, at this line or before it",
     "use the tensor itself, without requires_grad=True or nn.Parameter."},
    {"this runs under no_grad() or in a custom Function",
     "switch gradients on, or have that Function's backward() return one."},
    {"the value becomes a Python number", "use the tensor itself, without item() or float()."},
    {"the result here has no derivative",
     "use a soft choice such as softmax, or a straight-through estimator."},
    {"the graph is cut inside compiled code", "run without torch.compile to find the line."},
    {"the derivative of the op here is always 0",
     "use a straight-through estimator, such as x + (x.round() - x).detach()."},
};

// It costs nothing until a step has found a parameter without a gradient.
class NoGradient final : public Rule {
 public:
  explicit NoGradient(Run& run)
      : Rule(run),
        cuts_(run, [this](const TensorInfo& tensor) { return open_suspect_in(tensor); }) {}

  void forget(uint64_t storage) override { cuts_.forget(storage); }

  void sighted(const TrainingEvent& training_event, model::Parameter* /*parameter*/) override {
    if (training_event.kind == TrainingEvent::Kind::Graph) cuts_.note_graph(training_event);
  }

  void ran_forward(const Call& call) override {
    if (open_suspects_ > 0) cuts_.add(call);
  }

  void backward_begins(std::span<const model::Loss> losses) override {
    for (const model::Loss& loss : losses) {
      for (const Cuts::Cut* cut : cuts_.behind(loss.call)) {
        for (size_t i = 0; i < suspects_.size(); ++i) {
          Suspect& suspect = suspects_[i];
          // Zeros have many causes, of which only a flat op is a cut.
          if (!cut->sources.contains(i) || cut->is_in_doubt ||
              (suspect.gets_zeros && cut->kind != Cuts::Kind::Flat))
            continue;
          // If a program cuts one way on purpose, it may mean the others too.
          if (suspect.cut == nullptr || cut->kind > suspect.cut->kind) suspect.cut = cut;
          suspect.has_reached = true;
        }
        backward_ = loss.call.head();
      }
    }
  }

  void stepped(const TrainingEvent& /*step*/, std::span<const model::Held> all) override {
    bool is_due = false;
    for (const model::Held& held : all) {
      const model::Parameter& parameter = *held.parameter;
      const bool gets_zeros = held.has_gradient() && parameter.gradient_norm == 0;
      const bool is_starved = held.seen.has(TrainingEvent::kTrainable) &&
                              (gets_zeros || !held.seen.has(TrainingEvent::kHasGradient));
      auto place = places_.find(parameter.serial);
      if (place == places_.end()) {
        if (!is_starved || !has_room(suspects_.size(), kMostSuspects,
                                     "parameters without a gradient", run().coverage)) {
          continue;
        }
        place = places_.emplace(parameter.serial, suspects_.size()).first;
        suspects_.push_back({held.parameter});
      }
      Suspect& suspect = suspects_[place->second];
      // Something else may be training it, as a moving average or an evolution strategy does.
      const uint64_t events = parameter.gradients + parameter.changes;
      const bool is_left_alone = std::exchange(suspect.events, events) == events;
      const bool is_new = std::exchange(suspect.is_new, false);
      const bool is_trained = !is_left_alone && !is_new && !gets_zeros;
      suspect.has_learnt |= gets_zeros ? is_new && parameter.steps_held > 1
                                       : is_trained || parameter.gradient_serial != 0;
      suspect.gets_zeros = gets_zeros;
      if (!is_starved || is_trained) {
        close(suspect);
      } else if (suspect.is_open && std::exchange(suspect.has_reached, false)) {
        ++suspect.passes;
        is_due |= suspect.passes == kTimesToBelieve || suspect.passes == kPatience;
      } else if (!suspect.is_open && !suspect.is_reported) {
        std::tie(suspect.is_open, suspect.has_reached, suspect.passes, suspect.cut) =
            std::tuple(true, false, 1, nullptr);
        ++open_suspects_;
      }
    }
    if (is_due) judge(/*at_end=*/false);
  }

  void parameter_dies(model::Parameter& parameter) override {
    const auto place = places_.find(parameter.serial);
    if (place == places_.end()) return;
    if (suspects_[place->second].is_open && suspects_[place->second].passes >= kTimesToBelieve)
      finish();
    close(suspects_[place->second]);
    places_.erase(place);
    if (!places_.empty()) return;
    suspects_.clear();
    cuts_.forget_sources();
  }

  void finish() override {
    judge(/*at_end=*/true);
    for (size_t i = 0; i < suspects_.size(); ++i) {
      if (suspects_[i].is_open && !suspects_[i].has_learnt && cuts_.has_lost_track_of(i))
        run().coverage.lose(table_was_full(Cuts::kMostCuts, "lines that cut the graph"));
    }
  }

 private:
  struct Suspect {
    std::weak_ptr<const model::Parameter> parameter;
    uint64_t events = 0;  // its gradients and changes up to the last step
    const Cuts::Cut* cut = nullptr;
    int passes = 0;  // the step that opened it counts too
    bool is_new = true;
    bool is_open = false;  // its values are being followed
    bool has_reached = false;
    bool gets_zeros = false;  // and so has a gradient
    bool has_learnt = false;
    bool is_reported = false;
  };

  [[nodiscard]] std::optional<size_t> open_suspect_in(const TensorInfo& tensor) const {
    const model::Parameter* parameter = training().parameter_of(tensor);
    const auto found = parameter != nullptr ? places_.find(parameter->serial) : places_.end();
    return found != places_.end() && suspects_[found->second].is_open ? std::optional(found->second)
                                                                      : std::nullopt;
  }

  void close(Suspect& suspect) {
    if (std::exchange(suspect.is_open, false) && --open_suspects_ == 0) cuts_.start_again();
  }

  void judge(bool at_end) {
    std::map<std::pair<const Cuts::Cut*, bool>, std::vector<Symbol>> by_cut;
    int passes = 0;
    for (Suspect& suspect : suspects_) {
      const auto parameter = suspect.parameter.lock();
      if (!parameter || !suspect.is_open || suspect.passes < kTimesToBelieve ||
          suspect.cut->is_in_doubt)
        continue;
      const Cuts::Cut& cut = *suspect.cut;
      const bool is_never_meant = cut.kind <= Cuts::Kind::Checkpoint;
      // Freezing a part after some steps is common.
      if (suspect.has_learnt && !is_never_meant) continue;
      // Outside a model, numpy may be an environment that an actor meets before it starts to learn.
      const bool may_be_warm_up =
          cut.kind == Cuts::Kind::Numpy && cut.at.where.site->module.empty() && !at_end;
      const bool is_certain = is_never_meant && !suspect.has_learnt && !may_be_warm_up;
      if (!is_certain && !at_end && suspect.passes < kPatience) continue;
      by_cut[{&cut, is_certain}].push_back(parameter->name);
      passes = std::max(passes, suspect.passes);
      suspect.is_reported = true;
      close(suspect);
    }
    for (const auto& [key, names] : by_cut) {
      const auto [cut, is_certain] = key;
      const auto [how, fix] = kCutWordings[static_cast<size_t>(cut->kind)];
      Finding finding = finding_at(
          "no_gradient", is_certain,
          fmt::format("{} no gradient, because {}", parameters_then(names, "gets", "get"), how),
          cut->at);
      add_related(finding, "backward", backward_);
      finding.add("measured",
                  fmt::format("the values shaped the loss in {} steps, in none of which "
                              "the optimizer found a gradient{}",
                              passes, cut->kind == Cuts::Kind::Flat ? " other than 0" : ""));
      add_parameters(finding, names);
      finding.add(
          "fix", fmt::format("{}{}", cut->kind <= Cuts::Kind::Checkpoint ? "" : kUnlessMeant, fix));
      run().report(std::move(finding));
    }
  }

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
