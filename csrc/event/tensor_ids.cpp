#include "event/tensor_ids.h"

#include <algorithm>
#include <bit>
#include <span>

#include "event/digest.h"

namespace simple_trace {
namespace {

// A program can take any number of views of one storage, so old ones are forgotten.
constexpr size_t kMostLayouts = 1 << 20;
constexpr int64_t kOldestKept = kMostLayouts / 2;

uint64_t layout_hash(const TensorInfo& tensor) {
  uint64_t hash = extend_hash(Digest::kOfNothing, tensor.storage, tensor.offset);
  hash = extend_hash(hash, std::bit_cast<uintptr_t>(tensor.dtype),
                     std::bit_cast<uintptr_t>(tensor.form));
  for (const int64_t size : tensor.shape) hash = extend_hash(hash, size);
  for (const int64_t stride : tensor.strides) hash = extend_hash(hash, stride, 1);
  return hash;
}

// Kernels ask for this all the time, as with resolve_conj(), and the program never sees it.
bool is_passed_through(const Call& call, const TensorInfo& result) {
  return !result.written && std::ranges::any_of(call.arguments, [&](const Value& argument) {
    return argument.tensor.storage == result.storage &&
           layout_hash(argument.tensor) == layout_hash(result);
  });
}

}  // namespace

const TensorIds::Argument* TensorIds::Thread::argument_in(uint64_t storage) const {
  const auto given = std::span(arguments).subspan(open.back().arguments_from);
  const auto found = std::ranges::lower_bound(given, storage, {}, &Argument::storage);
  return found != given.end() && found->storage == storage ? &*found : nullptr;
}

// torch's kernels allocate without an op, perhaps where a freed result was, and its views look into
// sparse tensors.
int64_t TensorIds::Thread::oldest_in(uint64_t storage) const {
  if (open.empty()) return 0;
  if (const Argument* given = argument_in(storage)) return given->oldest;
  return open.back().has_own_buffers ? open.back().first_id : 0;
}

int64_t TensorIds::Process::first_valid(const Results& results) const {
  const auto found = valid_from.find(results.storage);
  return std::max(results.thread->valid_from, found != valid_from.end() ? found->second : 1);
}

int64_t TensorIds::Process::find(const TensorInfo& argument, const Thread& thread) const {
  const auto found = by_layout.find(layout_hash(argument));
  if (found == by_layout.end()) return 0;
  const Results& results = found->second;
  // Once its caller has returned, a nested result counts only if no top-level one is the same.
  const bool is_of_caller = !thread.open.empty() && results.nested >= thread.open.front().first_id;
  const int64_t first = std::max(first_valid(results), thread.oldest_in(argument.storage));
  for (const int64_t id : {is_of_caller ? results.nested : 0, results.top_level[argument.in_graph],
                           results.top_level[!argument.in_graph], results.nested}) {
    if (id >= first) return id;
  }
  return 0;
}

void TensorIds::Process::add(const TensorInfo& result, const Thread& thread) {
  sweeper.make_room(by_layout, [this](const auto& entry) {
    const Results& old = entry.second;
    const int64_t newest = std::max({old.top_level[0], old.top_level[1], old.nested});
    return newest < first_valid(old) ||
           (by_layout.size() > kMostLayouts && newest < next - kOldestKept);
  });
  Results& results = by_layout[layout_hash(result)];
  const bool is_top_level = thread.open.size() == 1;
  if (result.written && is_top_level) results = {};
  results.storage = result.storage;
  results.thread = &thread;
  (is_top_level ? results.top_level[result.in_graph] : results.nested) = result.id;
}

void TensorIds::begin(const Call& call) {
  Process& process = processes_[{call.thread.pid, call.thread.rank}];
  Thread& thread = process.threads[call.thread.tid];
  for (const uint64_t storage : call.untraced)
    (storage == Call::kAnyStorage ? thread.valid_from : process.valid_from[storage]) = process.next;
  for (const Value& argument : call.arguments) {
    if (argument.kind != Value::Kind::Tensor) continue;
    const TensorInfo& tensor = argument.tensor;
    if (tensor.is_new || call.op->is(Op::kBringsData))
      process.valid_from[tensor.storage] = process.next;
    tensor.id = process.find(tensor, thread);
    arguments_.push_back({tensor.storage, thread.oldest_in(tensor.storage)});
  }
  thread.open.push_back(
      {process.next, thread.arguments.size(), call.op->is(Op::kTorchKernel | Op::kView)});
  std::ranges::sort(arguments_);
  thread.arguments.insert(thread.arguments.end(), arguments_.begin(), arguments_.end());
  arguments_.clear();
}

void TensorIds::end(const Call& call) {
  Process& process = processes_[{call.thread.pid, call.thread.rank}];
  Thread& thread = process.threads[call.thread.tid];
  const bool is_top_level = thread.open.size() == 1;
  for (const Value& result : call.results) {
    if (result.kind != Value::Kind::Tensor) continue;
    const TensorInfo& tensor = result.tensor;
    tensor.id = process.next++;
    if (tensor.storage == 0) continue;
    if (thread.argument_in(tensor.storage) == nullptr) {
      int64_t& first = process.valid_from[tensor.storage];
      first = std::max(first, thread.open.back().first_id);
    } else if (!is_top_level && is_passed_through(call, tensor)) {
      continue;
    }
    process.add(tensor, thread);
  }
  thread.arguments.resize(thread.open.back().arguments_from);
  thread.open.pop_back();
}

}  // namespace simple_trace
