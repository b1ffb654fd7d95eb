#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>
#include <simple_trace/simple_trace.h>

#include <iostream>

int main() {
  const at::Tensor weight = at::ones({4, 4});
  {
    const simple_trace::TraceGuard guard{{.norms = true, .depth = 1}};
    std::cout << "traced:\n";
    const at::Tensor product = at::mm(weight, weight);

    const simple_trace::NoTraceGuard quiet;
    std::cout << "sum " << product.sum().item<float>() << '\n';
  }
}
