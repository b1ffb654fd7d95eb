#include "capture/describe/operators.h"

#include "base/leaked_singleton.h"
#include "event/call.h"

namespace simple_trace::capture {
namespace {

using Key = c10::DispatchKey;

constexpr c10::DispatchKeySet kBackendKeys{c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect};

struct Kernel {
  Key key;         // what the trace shows after the arrow
  Key backend;     // where the op ends up, past any transform
  bool delegates;  // it computes only by calling other ops
};

bool has_own_kernel(const c10::OperatorHandle& op, Key key) {
  return key != Key::Undefined && op.hasKernelForDispatchKey(key);
}

bool is_autograd(Key key) {
  return c10::isIncludedInAlias(key, Key::Autograd);
}

bool transforms(const c10::OperatorHandle& op, Key key) {
  if (is_autograd(key) || key == Key::ADInplaceOrView || key == Key::Tracer ||
      key == Key::PythonTLSSnapshot) {
    return false;
  }
  if (op.hasKernelForDispatchKey(key)) return !op.isKernelFallthroughKernel(key);
  constexpr Key kWithFallbacks[] = {Key::FuncTorchDynamicLayerFrontMode,
                                    Key::FuncTorchDynamicLayerBackMode,
                                    Key::FuncTorchBatched,
                                    Key::Batched,
                                    Key::Functionalize,
                                    Key::Conjugate,
                                    Key::Negative,
                                    Key::ZeroTensor,
                                    Key::Python};
  return std::ranges::count(kWithFallbacks, key) > 0;
}

// In the dispatcher's own order of preference.
Key backend_kernel(const c10::OperatorHandle& op, Key backend) {
  if (has_own_kernel(op, backend)) return backend;
  for (const Key alias :
       {Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd,
        Key::CompositeImplicitAutogradNestedTensor, Key::CompositeImplicitAutograd}) {
    const bool covers = backend == Key::Undefined
                            ? alias != Key::CompositeImplicitAutogradNestedTensor
                            : c10::isIncludedInAlias(backend, alias);
    if (covers && op.hasKernelForDispatchKey(alias)) return alias;
  }
  return backend;  // its fallback, if it has one
}

// Autograd and other layers that only hand the call on are skipped. A transform such as autocast or
// vmap is named, because it calls the op again, which appears as a nested line.
Kernel kernel_serving(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  const Key backend = (keys & kBackendKeys).highestPriorityTypeId();
  const Key last = backend_kernel(op, backend);
  const bool composite =
      last == Key::CompositeImplicitAutograd || last == Key::CompositeImplicitAutogradNestedTensor;
  while (keys.highestFunctionalityKey() > Key::BackendSelect) {
    const Key key = keys.highestPriorityTypeId();
    // An implicit composite also stands in for autograd, so nothing below that sees the op.
    if (composite && is_autograd(key) && !op.hasKernelForDispatchKey(key) &&
        !op.hasKernelForDispatchKey(Key::Autograd)) {
      break;
    }
    // These two resolve their arguments and then go on to the kernel, with no second call.
    const bool calls_again = key != Key::Conjugate && key != Key::Negative;
    if (transforms(op, key)) return {key, backend, calls_again || composite};
    keys = keys.remove(key);
  }
  return {last, backend, composite};
}

bool is_view(const c10::OperatorHandle& op, Facts facts) {
  if (facts.has(Fact::CopiesIfNeeded, Fact::Waits)) return false;
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns.front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || op.hasTag(at::Tag::inplace_view) ||
         facts.has(Fact::UndeclaredView);
}

bool examines(const c10::OperatorHandle& op, Facts facts) {
  return facts.has(Fact::GivesNumber, Fact::EndsConversion, Fact::Chooses, Fact::StartsBackward) ||
         (facts.has(Fact::ChoosesIfItGivesIndices) && op.schema().returns().size() == 2);
}

bool is_output(const c10::Argument& argument) {
  return argument.name().starts_with("out") && argument.alias_info() != nullptr;
}

bool is_collective(Facts facts) {
  return facts.has(Fact::Collective) && !facts.has(Fact::Waits, Fact::Local);
}

// These ops take their output by position, and may declare a write to an input that is only their
// scratch memory.
bool fills_named_output(const c10::OperatorHandle& op, Facts facts) {
  return facts.has(Fact::NamesItsGroup) && std::ranges::any_of(op.schema().arguments(), is_output);
}

bool overwrites(const c10::OperatorHandle& op, Facts facts) {
  if (facts.has(Fact::ProcessGroupOp)) return !facts.has(Fact::ReadsItsOutput, Fact::Local);
  return facts.has(Fact::Overwrites, Fact::Waits) || fills_named_output(op, facts) ||
         std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out);
}

uint16_t traits_of(const c10::OperatorHandle& op, Facts facts) {
  if (facts.has(Fact::Allocates)) return Op::kAllocation;
  if (facts.has(Fact::BringsData)) return Op::kView | Op::kBringsData;
  const uint16_t examining = examines(op, facts) ? Op::kExamines : 0;
  if (is_view(op, facts)) return Op::kView | examining;
  return examining | (is_collective(facts) ? Op::kCollective : 0) |
         (overwrites(op, facts) ? Op::kOverwrites : 0) |
         (op.hasTag(at::Tag::nondeterministic_seeded) ? Op::kRandom : 0) |
         (op.hasTag(at::Tag::data_dependent_output) ? Op::kSyncs : 0) |
         (op.hasTag(at::Tag::pointwise) ? Op::kPointwise : 0);
}

bool writes_to(const c10::OperatorHandle& op, Facts facts, const c10::Argument& argument) {
  if (fills_named_output(op, facts)) return is_output(argument);
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite())
    return !facts.has(Fact::WritesNothing);
  // The rest write without declaring it.
  if (facts.has(Fact::ProcessGroupOp, Fact::Waits))
    return !facts.has(Fact::Sends, Fact::Local) && &argument == op.schema().arguments().data();
  return facts.has(Fact::UpdatesRunningStatistics) && argument.name().starts_with("running_");
}

Schema read_schema(const c10::OperatorHandle& handle) {
  Schema schema;
  schema.name = Symbol(c10::toString(handle.operator_name()));
  schema.facts = Facts::of(schema.name.text());
  for (const c10::Argument& argument : handle.schema().arguments()) {
    c10::TypePtr type = argument.real_type();
    if (const auto* optional = type->castRaw<c10::OptionalType>())
      type = optional->getElementType();
    if (argument.name() == "non_blocking") schema.non_blocking = schema.arguments.size();
    const bool written = writes_to(handle, schema.facts, argument);
    schema.add({Symbol(argument.name()), type->kind(), written});
  }
  schema.traits = traits_of(handle, schema.facts);
  schema.takes_tensor_options = handle.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect);
  return schema;
}

}  // namespace

struct Operators::DeletionCounter final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override { ++deletions_; }
};

// A factory's backend comes from its dtype, layout and device arguments, as in BackendSelect.
c10::DispatchKeySet Operators::keys_from_options(const Schema& schema,
                                                 const CallValues& arguments) {
  const auto [dtype, layout, device] = arguments.factory_options(schema);
  try {
    return c10::DispatchKeySet(c10::computeDispatchKey(dtype, layout, device));
  } catch (const c10::Error&) {
    return {};  // the op is about to raise the same error
  }
}

bool Operators::has_other_kernel(const c10::OperatorHandle& handle, const Operator& serving) {
  return serving.has_backend_kernel != has_own_kernel(handle, serving.backend);
}

void Schema::add(const Argument& argument) {
  if (argument.written) written.push_back(arguments.size());
  arguments.push_back(argument);
  const auto type = static_cast<uint64_t>(argument.type);
  hash = extend_hash(hash,
                     uint64_t{argument.name.id()} << 32 | type << 1 | (argument.written ? 1 : 0));
}

Operators::Recent Operators::find_known(const c10::OperatorHandle& handle,
                                        c10::DispatchKeySet keys) {
  const size_t address = std::hash<c10::OperatorHandle>{}(handle);
  std::unique_ptr<Known>& known = by_address_[address];
  const uint32_t deletions = deletions_.load(std::memory_order_relaxed);
  if (!known || known->deletions != deletions) {
    if (known) outdated_.push_back(std::move(known));
    known = std::make_unique<Known>(Known{read_schema(handle), {}, deletions});
  }
  const Schema& schema = known->schema;
  const auto recent = [&](const Operator& serving) {
    const bool is_settled =
        serving.backend == c10::DispatchKey::Undefined ||
        (schema.facts.has(Fact::Aten) && serving.backend == c10::DispatchKey::CPU);
    return Recent{address, deletions, is_settled, serving};
  };
  auto& servings = known->servings;
  if (const auto found = std::ranges::find(servings, keys, &Operator::keys);
      found != servings.end()) {
    if (!has_other_kernel(handle, *found)) return recent(*found);
    servings.erase(found);
  }
  const Kernel kernel = kernel_serving(handle, keys);
  const bool torch_kernel =
      !kernel.delegates && (schema.traits & Op::kView) == 0 &&
      schema.facts.has(Fact::Aten, Fact::ProcessGroupOp, Fact::SymmetricMemoryOp);
  const auto traits =
      static_cast<uint16_t>(schema.traits | (kernel.delegates ? Op::kDelegates : 0) |
                            (torch_kernel ? Op::kTorchKernel : 0));
  const Op& op = Op::intern(schema.name, Symbol(c10::toString(kernel.key)), traits);
  servings.push_back({&schema, &op, keys, kernel.backend, has_own_kernel(handle, kernel.backend),
                      schema.takes_tensor_options, !schema.written.empty(),
                      !op.is(Op::kCollective) && !op.has(Fact::ReplacesData), schema.hash});
  return recent(servings.back());
}

Operator outside_operator(const OutsideOp& op, c10::DispatchKeySet keys, size_t arguments,
                          Schema& schema) {
  schema.name = op.op->name;
  schema.arguments.clear();
  schema.written.clear();
  for (size_t i = 0; i < arguments; ++i) {
    const auto declared = i < op.arguments.size() ? op.arguments[i] : OutsideOp::Argument{};
    schema.add({declared.name, c10::TypeKind::AnyType, declared.written});
  }
  return {&schema, op.op, keys, c10::DispatchKey::Undefined, false, false, !schema.written.empty()};
}

void watch_operator_registry() {
  leaked_singleton([] {
    return c10::Dispatcher::singleton().addRegistrationListener(
        std::make_unique<Operators::DeletionCounter>());
  });
}

}  // namespace simple_trace::capture
