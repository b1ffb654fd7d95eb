#include "rules/nan/search.h"

#include <algorithm>
#include <set>

namespace simple_trace::rules::nan {
namespace {

// If more ranks than this have one origin, the first stands for them all.
constexpr size_t kMostRanksApart = 2;

bool was_received(const Taint& taint) {
  return taint->origin->kind == Origin::Kind::Received;
}

// Who gave NaN or Inf to which collective.
class Senders {
 public:
  explicit Senders(std::span<const NanSearch::Outcome> processes) {
    for (const NanSearch::Outcome& process : processes) {
      for (const auto& [collective, taint] : process.sent) {
        std::vector<Taint>& kept =
            sent_[{collective.step, was_received(taint), collective.ordinal}];
        // A receiver needs only one that is not its own.
        if (kept.empty() ||
            (kept.size() == 1 && !have_one_process(*kept[0]->origin, *taint->origin)))
          kept.push_back(taint);
      }
    }
  }

  [[nodiscard]] Taint traced_back(Taint taint) const {
    for (std::set<const Origin*> seen;
         was_received(taint) && seen.insert(taint->origin.get()).second;) {
      const Taint sent = sender_of(*taint->origin);
      if (!sent) break;
      TaintPath joined = *sent;
      joined.met_parameter |= taint->met_parameter;
      joined.hops.push_back({taint->origin->call.op, taint->origin->call.where});
      taint = std::make_shared<TaintPath>(std::move(joined));
    }
    return taint;
  }

 private:
  static bool have_one_process(const Origin& a, const Origin& b) {
    return a.call.thread.pid == b.call.thread.pid && a.call.thread.rank == b.call.thread.rank;
  }

  // The taint that another rank gave to the same collective. Ranks that use send and recv, or other
  // process groups, number their collectives differently. Then it takes the nearest one up to that
  // step.
  [[nodiscard]] Taint sender_of(const Origin& received) const {
    const auto [step, ordinal] = received.next_collective;
    const auto of_another = [&](const std::vector<Taint>& taints) {
      const auto found = std::ranges::find_if(
          taints, [&](const Taint& taint) { return !have_one_process(*taint->origin, received); });
      return found != taints.end() ? *found : nullptr;
    };
    for (const bool passed_on : {false, true}) {
      const auto same = sent_.find({step, passed_on, ordinal});
      if (Taint taint = same != sent_.end() ? of_another(same->second) : nullptr) return taint;
    }
    Taint nearest;
    int64_t nearest_step = 0;
    for (auto entry = std::reverse_iterator(sent_.upper_bound({step, true, UINT64_MAX}));
         entry != sent_.rend() && (!nearest || std::get<0>(entry->first) == nearest_step);
         ++entry) {
      if (const Taint taint = of_another(entry->second))
        std::tie(nearest, nearest_step) = std::tie(taint, std::get<0>(entry->first));
    }
    return nearest;
  }

  // By step, whether the sender had received the values itself, and ordinal.
  std::map<std::tuple<int64_t, bool, uint64_t>, std::vector<Taint>> sent_;
};

std::vector<JobHarm> grouped_by_line(std::vector<Harm> harms) {
  const auto line_of = [](const Harm& harm) {
    const Call& call = harm.path->origin->call;
    return std::tuple(call.op->name.id(), call.where.site, harm.is_certain());
  };
  const auto rank_of = [](const Harm& harm) { return harm.path->origin->call.thread.rank; };
  const auto place_of = [&](const Harm& harm) {
    const auto [op, site, certain] = line_of(harm);
    return std::tuple(rank_of(harm), op, site);
  };
  std::set<std::tuple<int32_t, uint32_t, const Site*>> seen;
  std::set<std::tuple<int32_t, uint32_t, const Site*>> reach_loss;
  for (const Harm& harm : harms) {
    if (harm.reaches_loss) reach_loss.insert(place_of(harm));
  }
  std::erase_if(harms, [&](const Harm& harm) { return !seen.insert(place_of(harm)).second; });
  for (Harm& harm : harms) harm.reaches_loss = reach_loss.contains(place_of(harm));
  std::map<std::tuple<uint32_t, const Site*, bool>, std::vector<int>> ranks;
  for (const Harm& harm : harms) ranks[line_of(harm)].push_back(rank_of(harm));
  std::vector<JobHarm> grouped;
  for (Harm& harm : harms) {
    const std::vector<int>& all = ranks[line_of(harm)];
    if (all.size() <= kMostRanksApart) {
      grouped.push_back({std::move(harm), {}});
    } else if (rank_of(harm) == all.front()) {
      grouped.push_back({std::move(harm), {all.begin() + 1, all.end()}});
    }
  }
  return grouped;
}

}  // namespace

std::vector<JobHarm> harms_across_ranks(std::span<const NanSearch::Outcome> processes) {
  std::vector<WorkerOutput> worker_outputs;
  for (const NanSearch::Outcome& process : processes)
    worker_outputs.insert(worker_outputs.end(), process.worker_outputs.begin(),
                          process.worker_outputs.end());
  const Senders senders(processes);
  std::vector<Harm> harms;
  for (const NanSearch::Outcome& process : processes) {
    for (Harm harm : process.harms) {
      harm.path = traced_to_worker(senders.traced_back(harm.path), worker_outputs);
      if (harm.doubt == Doubt::UndefinedMetric &&
          !(harm.path->origin->is_metric && may_be_metric(*harm.path)))
        harm.doubt = Doubt::None;
      harms.push_back(std::move(harm));
    }
  }
  std::ranges::stable_sort(harms, {}, [&](const Harm& harm) {
    const Origin& origin = *harm.path->origin;
    const std::tuple among_ranks(was_received(harm.path), origin.next_collective,
                                 harm.at.thread.rank != origin.call.thread.rank);
    return std::pair(!harm.is_certain(),
                     processes.size() > 1 ? among_ranks : decltype(among_ranks)());
  });
  return grouped_by_line(std::move(harms));
}

}  // namespace simple_trace::rules::nan
