#include "capture/describe/groups.h"

#include <map>
#include <mutex>
#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/leaked_singleton.h"
#include "event/rank_list.h"
#include "session/hooks.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMostGroups = 10'000;

struct KnownGroup {
  Symbol name;
  Symbol ranks;
  // A new group may get a destroyed one's name, and a later session has missed some collectives.
  const c10d::ProcessGroup* object = nullptr;
  uint64_t session = 0;
  uint64_t collectives = 0;
  std::map<std::pair<const Op*, int64_t>, uint64_t> messages;  // by the op and the peer
};

std::vector<int> members_of(const std::string& name, const c10d::ProcessGroup* group) {
  const PythonHooks* hooks = python_hooks;
  std::vector<int> ranks;
  if (hooks != nullptr) ranks = hooks->ranks_of_group(name);
  if (ranks.empty() && group != nullptr && group->getSize() == process::membership().ranks) {
    ranks.resize(group->getSize());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  return ranks;
}

uint64_t collectives_so_far(c10d::ProcessGroup& group) {
  try {
    return group.getSequenceNumberForGroup();
  } catch (const c10::Error&) {
    return 0;  // not all backends count them
  }
}

// `group` is null for an op that only names it.
GroupUse use_of(const std::string& name, c10d::ProcessGroup* group, const RunningCall& running,
                const c10::IValue& peer) {
  const uint64_t session = running.sink->session().id;
  std::unique_lock lock(process::mutex());
  auto& groups = leaked_singleton([] { return std::map<std::string, KnownGroup>(); });
  if (groups.size() >= kMostGroups && !groups.contains(name)) {
    lose_in_process(table_was_full(kMostGroups, "process groups"));
    return {};
  }
  KnownGroup& known = groups[name];
  if (known.session != session || (group != nullptr && known.object != group)) {
    lock.unlock();
    const Symbol ranks(encode_ranks(members_of(name, group)));
    lock.lock();
    known.name = Symbol(name.empty() ? "(unnamed)" : name);
    std::tie(known.ranks, known.object, known.session) = std::tuple(ranks, group, session);
    if (group != nullptr)
      known.collectives = std::max(known.collectives, collectives_so_far(*group));
  }
  const Op& op = *running.call.op;
  uint64_t& count = op.has(Fact::Sends, Fact::Receives)
                        ? known.messages[{&op, peer.isNone() ? -1 : peer.toInt()}]
                        : known.collectives;
  return {known.name, known.ranks, count++};
}

}  // namespace

void describe_group(RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  const Op& op = *running.call.op;
  if (!op.has(Fact::ProcessGroupOp, Fact::NamesItsGroup) || !op.is(Op::kTorchKernel)) return;
  // A collective is counted once, however many sessions trace it.
  for (const RunningCall* outer = running.outer; outer != nullptr; outer = outer->outer) {
    if (outer->sink == nullptr || outer->call.group.name.empty()) continue;
    running.call.group = outer->call.group;
    return;
  }
  const NamedArguments named{*running.serving.schema, arguments};
  if (const c10::IValue name = named[{"group_name"}]; name.isString()) {
    running.call.group = use_of(name.toStringRef(), nullptr, running, {});
    return;
  }
  const c10::IValue boxed = named[{"process_group"}];
  if (!boxed.isObject()) return;
  // toCustomClass() would need symbols that a torch without torch.distributed lacks.
  const auto holder = boxed.toObjectRef().getSlot(0).toCapsule();
  auto& group = static_cast<c10d::ProcessGroup&>(*holder);
  try {
    running.call.group =
        use_of(group.getGroupName(), &group, running, named[{op.has(Fact::Sends) ? "dst" : "src"}]);
  } catch (const c10::Error&) {
    return;  // the group has no backend, so the op is about to raise
  }
}

}  // namespace simple_trace::capture
