#include "event/consumer.h"

namespace simple_trace {

Details Details::of(const Options& options) {
  return {.shapes = options.shapes.value_or(false) || options.norms || options.hashes,
          .figures = {.summary = options.norms, .hash = options.hashes},
          .timing = options.timing.value_or(false),
          .where = options.where.value_or(false),
          .sync = options.sync};
}

Needs& Needs::operator|=(const Needs& other) {
  for (const auto flag : {&Details::shapes, &Details::timing, &Details::where, &Details::sync})
    details.*flag |= other.details.*flag;
  using values::Wanted;
  for (const auto flag : {&Wanted::summary, &Wanted::hash, &Wanted::sketch})
    details.figures.*flag |= other.details.figures.*flag;
  for (const auto flag : {&Needs::start_times, &Needs::input_figures, &Needs::view_figures,
                          &Needs::kernel_insides, &Needs::exact_figures, &Needs::waits_for_devices,
                          &Needs::live_results, &Needs::may_raise, &Needs::explanations}) {
    this->*flag |= other.*flag;
  }
  // Figures belong to the descriptions of tensors.
  details.shapes |= details.figures.any();
  return *this;
}

}  // namespace simple_trace
