#include "event/consumer.h"

namespace simple_trace {

Details Details::of(const Options& options) {
  const values::Wanted figures{.summary = options.norms || options.rows,
                               .hash = options.hashes || options.rows};
  return {.shapes = options.shapes.value_or(false) || figures.any(),
          .figures = figures,
          .timing = options.timing.value_or(false),
          .where = options.where.value_or(false),
          .sync = options.sync};
}

Needs& Needs::operator|=(const Needs& other) {
  for (const auto flag : {&Details::shapes, &Details::timing, &Details::where, &Details::sync,
                          &Details::training, &Details::memory, &Details::scratch}) {
    details.*flag |= other.details.*flag;
  }
  using values::Wanted;
  for (const auto flag : {&Wanted::summary, &Wanted::hash, &Wanted::sketch, &Wanted::rows})
    details.figures.*flag |= other.details.figures.*flag;
  for (const auto flag :
       {&Needs::start_times, &Needs::input_figures, &Needs::view_figures, &Needs::whole_figures,
        &Needs::kernel_insides, &Needs::exact_figures, &Needs::waits_for_devices,
        &Needs::live_results, &Needs::may_raise, &Needs::explanations, &Needs::survivors,
        &Needs::peaks, &Needs::crashes, &Needs::evidence, &Needs::may_stop}) {
    this->*flag |= other.*flag;
  }
  // Figures and storages are found through the descriptions of tensors.
  details.shapes |= details.figures.any() || details.memory;
  return *this;
}

}  // namespace simple_trace
