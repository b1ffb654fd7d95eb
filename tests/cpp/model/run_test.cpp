#include "model/run.h"

#include "catch.h"

namespace simple_trace::model {
namespace {

Call call_of(std::string_view name, uint16_t traits, uint32_t depth = 0, int32_t tid = 1) {
  return {.op = &Op::intern(Symbol(name), Symbol("CPU"), traits),
          .thread = {1, tid},
          .depth = depth,
          .where = {.phase = Phase::Forward}};
}

void add_tensor_list(Values& values, int64_t count, uint64_t first_storage) {
  values.add(Value::Kind::List).integer = count;
  for (int64_t i = 0; i < count; ++i)
    values.add(Value::Kind::Tensor).tensor.storage = first_storage + i;
}

TEST_CASE("a kernel owns the ops inside it, and a composite does not") {
  Nesting nesting;
  const Call composite = call_of("aten::linear", Op::kDelegates);
  const Call kernel = call_of("aten::addmm", Op::kTorchKernel, 1);
  const Call inner = call_of("aten::copy_", Op::kTorchKernel, 2);
  CHECK(nesting.begin(composite) == Owner::Program);
  CHECK(nesting.begin(kernel) == Owner::Program);
  CHECK(nesting.begin(inner) == Owner::Kernel);
  CHECK(nesting.begin(call_of("aten::add", 0, 2, /*tid=*/2)) == Owner::Program);
  CHECK(nesting.end(inner) == Owner::Kernel);
  CHECK(nesting.outermost(kernel)->op == composite.op);
  CHECK(nesting.end(kernel) == Owner::Program);
  CHECK(nesting.begin(call_of("aten::t", Op::kView, 1)) == Owner::Program);
}

TEST_CASE("a backend owns its thread's ops from the moment that a collective starts") {
  Nesting nesting;
  const Call early = call_of("aten::copy_", Op::kTorchKernel, 0, /*tid=*/2);
  Call collective = call_of("c10d::allreduce_", Op::kTorchKernel | Op::kCollective);
  collective.where.site = &Site::intern({.file = Symbol("train.py"), .line = 3});
  CHECK(nesting.begin(early) == Owner::Program);
  CHECK(nesting.begin(collective) == Owner::Program);
  CHECK(nesting.end(early) == Owner::Backend);
  CHECK(nesting.begin(early) == Owner::Backend);
  CHECK(nesting.end(early) == Owner::Backend);
  CHECK(nesting.end(collective) == Owner::Program);
}

TEST_CASE("a result of a foreach op comes from its own item, even if a list of numbers was cut") {
  const auto name =
      GENERATE("aten::_foreach_mul.ScalarList", "aten::_fused_sgd", "mylib::scale_foreach_row");
  Call call = call_of(name, Op::kTorchKernel);
  add_tensor_list(call.arguments, 5, 10);
  call.arguments.add(Value::Kind::List).integer = 3;
  for (const double scale : {0.5, 1.5}) call.arguments.add(Value::Kind::Float).real = scale;
  call.arguments.add(Value::Kind::Word).text = "...";
  add_tensor_list(call.results, 5, 20);
  if (!call.op->has(Fact::Aten)) {
    CHECK(count_items(call) == 0);
    CHECK(inputs_of(call, 2).size() == 8);
    return;
  }
  REQUIRE(count_items(call) == 5);
  const auto inputs = inputs_of(call, 2);
  REQUIRE(inputs.size() == 2);
  CHECK((inputs[0]->tensor.storage == 11 && inputs[1]->real == 1.5));
  Call last;
  select_item(call, {4, 5}, last);
  CHECK((last.arguments[1].tensor.storage == 14 && last.arguments[3].text == "..."));
  CHECK((last.results.size() == 2 && last.results[1].tensor.storage == 24));
  // Such a result, like the loss scaler's found_inf, depends on all the items.
  call.results.add(Value::Kind::Tensor);
  CHECK(count_items(call) == 0);
  CHECK(inputs_of(call, 6).size() == 8);
}

TEST_CASE("a new storage inherits neither the id nor the slots of the freed one at its address") {
  Run run({});
  StorageSlot<int> notes(run.storages);
  Call call = call_of("aten::neg", Op::kTorchKernel);
  TensorInfo& tensor = call.arguments.add(Value::Kind::Tensor).tensor = {.storage = 7};
  notes[tensor] = 1;
  const StorageId first = run.storages.id_of(tensor);
  run.begin(call);
  CHECK((notes[tensor] == 1 && run.storages.id_of(tensor) == first));
  tensor.is_new = true;
  run.begin(call);
  CHECK((notes[tensor]++ == 0 && !run.storages.has_id(tensor, first)));
  const StorageId second = run.storages.id_of(tensor);
  run.end(call);
  CHECK((notes[tensor] == 1 && second != first && run.storages.has_id(tensor, second)));
  call.freed = {7};
  run.end(call);
  CHECK((notes.find(7) == nullptr && run.storages.id_of(tensor) > second));
  notes[TensorInfo{}] = 1;
  CHECK(notes[TensorInfo{}] == 0);
}

TEST_CASE("ones_like marks a loss only if a backward op follows it on its thread") {
  Run run({.training = true});
  std::vector<std::pair<size_t, size_t>> passes;  // how many losses and roots each had
  Subscription subscription = run.events.backward_began.subscribe([&](const BackwardPass& pass) {
    passes.emplace_back(pass.losses.size(), pass.roots.size());
  });
  const auto feed = [&](std::initializer_list<Call> calls) {
    for (const Call& call : calls) {
      run.begin(call);
      run.end(call);
    }
  };
  Call of_loss = call_of("aten::ones_like", Op::kTorchKernel);
  of_loss.arguments.add(Value::Kind::Tensor).tensor = {.storage = 7};
  Call of_vector = of_loss;
  of_vector.arguments[0].tensor.shape = {3};
  Call backward = call_of("aten::mul", Op::kTorchKernel);
  backward.where.phase = Phase::Backward;
  const Call forward = call_of("aten::mul", Op::kTorchKernel);
  const Call of_loader = call_of("aten::stack", Op::kTorchKernel, 0, /*tid=*/2);
  feed({of_loss, of_loader, backward, backward, of_loss, forward, backward, of_vector, backward});
  CHECK(passes == decltype(passes){{1, 1}, {0, 0}, {0, 1}});
  CHECK(run.last_backward().op == of_loss.op);
  subscription = nullptr;
  feed({of_loss, backward});
  CHECK(passes.size() == 3);
}

}  // namespace
}  // namespace simple_trace::model
