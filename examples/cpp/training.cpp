// Trains six identical blocks. In the fourth step, one of them takes the logarithm of a negative
// number.

#include <simple_trace/simple_trace.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <string>

struct Block : torch::nn::Module {
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(8, 8));
  double floor = 2;

  torch::Tensor forward(const torch::Tensor& x) { return x + (linear(x).tanh() + floor).log(); }
};

int main() {
  torch::manual_seed(0);
  torch::nn::ModuleList blocks;
  for (int i = 0; i < 6; ++i) blocks->push_back(std::make_shared<Block>());
  torch::optim::SGD optimizer(blocks->parameters(), /*lr=*/0.01);

  for (int step = 0; step < 5; ++step) {
    blocks->at<Block>(4).floor -= 0.3;  // a schedule that goes too far
    torch::Tensor x = torch::randn({16, 8});
    for (size_t i = 0; i < blocks->size(); ++i) {
      const simple_trace::Scope scope{"block" + std::to_string(i)};
      x = blocks->at<Block>(i).forward(x);
    }
    optimizer.zero_grad();
    x.square().mean().backward();
    optimizer.step();
  }
}
