#include "dispatch/fill_figures.h"

#include <atomic>

#include "dispatch/reading.h"
#include "sinks/messages.h"
#include "trace/spelling.h"

namespace simple_trace::dispatch {

void fill_figures(const at::Tensor& tensor, values::Wanted wanted, bool wait, TensorInfo& info) {
  try {
    auto reading = Reading::start(tensor, wanted);
    if (!reading) return;
    if (wait || reading->is_on_host()) {
      info.figures = reading->wait();
    } else {
      info.late = std::make_shared<Reading>(std::move(*reading));
    }
  } catch (const c10::Error& error) {
    // A backend may lack an op, or memory, for the reductions. The rest of the trace is still of
    // use.
    static std::atomic<bool> reported{false};
    if (!reported.exchange(true)) {
      report(c10::str("some values on ", info.device.text(), " cannot be read and are left out: ",
                      first_line(error.what_without_backtrace())));
    }
  }
}

}  // namespace simple_trace::dispatch
