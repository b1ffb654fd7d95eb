#include "base/signals.h"

#include <array>
#include <atomic>
#include <mutex>

#include "base/process.h"

namespace simple_trace {
namespace {

std::array<std::atomic<uint64_t>, NSIG> deliveries{};
std::array<struct sigaction, NSIG> earlier_handlers{};

void count_delivery(int signal, siginfo_t* info, void* context) {
  ++deliveries[signal];
  ++process::generation;
  const struct sigaction& earlier = earlier_handlers[signal];
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) return;
  if ((earlier.sa_flags & SA_SIGINFO) != 0) return earlier.sa_sigaction(signal, info, context);
  earlier.sa_handler(signal);
}

}  // namespace

SignalSwitch::SignalSwitch(int signal) : signal_(signal) {
  if (signal == 0) return;
  const std::lock_guard lock(process::mutex());
  deliveries_before_ = deliveries[signal];
  struct sigaction action{};
  sigaction(signal, nullptr, &action);
  if (action.sa_sigaction == count_delivery) return;
  earlier_handlers[signal] = action;
  action.sa_sigaction = count_delivery;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(signal, &action, nullptr);
}

bool SignalSwitch::on() const {
  return signal_ == 0 || (deliveries[signal_] - deliveries_before_) % 2 == 1;
}

}  // namespace simple_trace
