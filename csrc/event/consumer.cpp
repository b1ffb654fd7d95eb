#include "event/consumer.h"

namespace simple_trace {

Details Details::of(const Options& options) {
  const stats::Wanted stats{.summary = options.norms || options.rows,
                            .hash = options.hashes || options.rows};
  return {.shapes = options.shapes.value_or(false) || stats.any(),
          .stats = stats,
          .timing = options.timing.value_or(false),
          .where = options.where.value_or(false),
          .sync = options.sync};
}

Needs& Needs::operator|=(const Needs& other) {
  for (const auto flag : {&Details::shapes, &Details::timing, &Details::where, &Details::sync,
                          &Details::training, &Details::memory, &Details::scratch}) {
    details.*flag |= other.details.*flag;
  }
  using stats::Wanted;
  for (const auto flag : {&Wanted::summary, &Wanted::hash, &Wanted::sketch, &Wanted::rows})
    details.stats.*flag |= other.details.stats.*flag;
  for (const auto flag :
       {&Needs::start_times, &Needs::input_stats, &Needs::view_stats, &Needs::whole_stats,
        &Needs::kernel_insides, &Needs::exact_stats, &Needs::waits_for_devices,
        &Needs::live_results, &Needs::may_raise, &Needs::explanations, &Needs::peaks,
        &Needs::crashes, &Needs::dump_store, &Needs::may_stop}) {
    this->*flag |= other.*flag;
  }
  if (other.wants_rows_of != nullptr) wants_rows_of = other.wants_rows_of;
  if (other.wants_name_of != nullptr) wants_name_of = other.wants_name_of;
  // Statistics and storages are found through the descriptions of tensors.
  details.shapes |= details.stats.any() || details.memory;
  return *this;
}

}  // namespace simple_trace
