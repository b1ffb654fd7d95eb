// C++ programs of several kinds, chosen by the first argument. The Python tests find lines by the
// comments at their ends.

#include <ATen/Parallel.h>
#include <simple_trace/simple_trace.h>
#include <torch/autograd.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/library.h>
#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <csignal>
#include <future>
#include <iostream>
#include <map>
#include <thread>

namespace program {

namespace st = simple_trace;
using torch::Tensor;
using Arguments = std::vector<std::string>;

Tensor weights() {
  return torch::ones({3}).requires_grad_();
}

// Each step's loss has that step's number plus two for its exponent.
Tensor loss_of(const Tensor& w, int step) {
  return w.pow(step + 2).sum();  // loss
}

void train(torch::optim::Optimizer& optimizer, const Tensor& w, int first, int last,
           int passes = 1) {
  for (int step = first; step < last; ++step) {
    optimizer.zero_grad(/*set_to_none=*/step % 2 == 0);
    for (int pass = 0; pass < passes; ++pass) loss_of(w, step).backward();
    optimizer.step();  // update
  }
}

struct SignDescent final : torch::optim::Optimizer {
  explicit SignDescent(const Tensor& w)
      : Optimizer({w}, std::make_unique<torch::optim::SGDOptions>(0.1)) {}

  [[gnu::noinline]] static void move(const Tensor& w) { w.sub_(w.grad().sign(), 0.01); }
  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const Tensor& w : param_groups()[0].params()) move(w);
    return {};
  }
};

void optimizers(const Arguments& arguments) {
  const std::string& kind = arguments.at(0);
  const Tensor w = weights();
  torch::optim::SGD sgd({w}, 0.01);
  if (kind == "sgd") train(sgd, w, 0, 4);
  if (kind == "accumulating") train(sgd, w, 0, 4, 3);
  if (kind == "own") {
    SignDescent own(w);
    train(own, w, 0, 4);
  }
  for (int first = 0; kind == "replaced" && first < 4; first += 2) {
    static std::vector<Tensor> kept;
    torch::optim::Adam adam({kept.emplace_back(weights())});
    train(adam, kept.back(), first, first + 2);
  }
  const Tensor critic = weights();
  torch::optim::Adam second({critic});
  for (int step = 0; kind == "two" && step < 4; ++step) {
    train(sgd, w, step, step + 1);
    critic.exp().sum().backward();
    second.step();
  }
  if (kind == "stateless") {
    train(sgd, w, 0, 4);
    train(second, critic, 4, 30);
  }
  for (int step = 0; kind == "manual" && step < 4; ++step) {
    const Tensor gradient = torch::autograd::grad({loss_of(w, step)}, {w}).at(0);
    w.data().sub_(gradient, 0.01);
  }
  torch::optim::LBFGS lbfgs({w}, torch::optim::LBFGSOptions(0.01).max_iter(3));
  for (int step = 0; kind == "closure" && step < 4; ++step) {
    lbfgs.step([&] {
      lbfgs.zero_grad();
      Tensor loss = loss_of(w, step);
      loss.backward();
      return loss;
    });
  }
}

void by_hand(const Arguments& arguments) {
  const Tensor w = weights();
  for (int step = 0; step < 4; ++step) {
    if (arguments.size() > 1) st::step(step);
    Tensor loss;
    {
      RECORD_USER_SCOPE("encoder.block4");
      const st::Scope outer{"net"};
      const st::Scope inner{"größe"};
      loss = w.mul(step == std::stoi(arguments.at(0)) ? -1 : 1).log().sum();  // labelled
    }
    RECORD_USER_SCOPE("all of backward");
    loss.backward();
  }
}

struct Root final : torch::autograd::Function<Root> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x.sqrt();  // custom forward
  }
  [[gnu::noinline]] static std::vector<Tensor> backward(
      torch::autograd::AutogradContext* /*context*/, const std::vector<Tensor>& gradients) {
    const Tensor gradient = gradients[0].cos();  // custom backward
    return {gradient};
  }
};

void custom_function(const Arguments& /*arguments*/) {
  Root::apply(weights()).sum().backward();
}

// Each request of thread t runs t + 1 negations, and another on a thread of torch's pool.
void server(const Arguments& arguments) {
  const int requests = std::stoi(arguments.at(1));
  const Tensor x = torch::ones({2});
  const auto serve = [&](int thread) {
    const std::string own = "thread" + std::to_string(thread) + ".trace";
    const st::TraceGuard guard{
        {.output = arguments[0] == "own" ? own : "all.trace", .this_thread = true}};
    const st::Scope scope{std::to_string(thread)};
    for (int i = 0; i <= thread; ++i) x.neg();
    std::promise<void> done;
    at::launch([&] {
      x.mul(thread);
      done.set_value();
    });
    done.get_future().wait();
  };
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int request = 0; request < requests; ++request) {
        arguments[0] == "new threads" ? std::thread(serve, thread).join() : serve(thread);
        x.cos();
      }
    });
  }
}

// The third of many requests gives NaN, which is read only through a pointer.
void serve_nan(const Arguments& arguments) {
  const Tensor buffer = torch::zeros({2});
  for (int request = 0; request < 300; ++request) {
    try {
      Tensor y = torch::full({2}, request == 2 ? -1.0 : 1.0).log();  // served
      if (arguments.at(0) == "buffer") y = buffer.copy_(y);
      if (arguments.at(0) == "repaired") y = y.nan_to_num();
      std::cerr << (request == 299 || std::isnan(*y.const_data_ptr<float>()) ? "answered\n" : "");
    } catch (const st::NonFiniteError& error) {
      std::cout << "caught in request " << request << ": " << error.what() << '\n';
    }
  }
}

void script(const Arguments& arguments) {
  torch::jit::Module model = torch::jit::load(arguments.at(0));
  for (const int size : {4, 4, 4, 4, 5}) {
    try {
      model.forward({torch::ones({2, size})}).toTensor().sum().backward();  // enters the script
    } catch (const st::NonFiniteError&) {
      std::cout << "NonFiniteError\n";
    } catch (const std::exception& error) {
      std::cout << std::string_view(error.what()).substr(0, 61) << '\n';
    }
  }
}

void crash_in_kernel(const Tensor& x, int64_t how) {
  x.clone().zero_();
  if (how == 0) std::abort();
  const auto fault = [] { (void)std::raise(SIGSEGV); };
  how == 1 ? fault() : std::thread(fault).join();
}

TORCH_LIBRARY(program, library) {
  library.def("crash(Tensor x, int how) -> ()");
  library.impl("crash", torch::dispatch(c10::DispatchKey::CPU, crash_in_kernel));
}

void crash(const Arguments& arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("program::crash", "");
  const Tensor x = torch::ones({2});
  if (arguments.at(0) == "outside") std::abort();
  op.typed<void(const Tensor&, int64_t)>().call(x, std::stoi(arguments[0]));  // crashes
}

}  // namespace program

int main(int argc, char** argv) {
  using namespace program;
  const std::map<std::string, void (*)(const Arguments&)> programs{
      {"optimizers", optimizers},
      {"by hand", by_hand},
      {"custom function", custom_function},
      {"server", server},
      {"serve nan", serve_nan},
      {"script", script},
      {"crash", crash}};
  programs.at(argv[1])({argv + 2, argv + argc});
}
