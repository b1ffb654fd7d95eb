// Links the tracer and calls nothing in it. Its argument is how many times to run its op.

#include <ATen/ops/ones.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  const at::Tensor ones = at::ones({3});
  for (int i = argc > 1 ? std::stoi(argv[1]) : 1; i > 0; --i) ones.neg();
  std::cerr << "finished\n";
}
