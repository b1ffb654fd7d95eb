#include "rules/nan/mixture.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace simple_trace::rules::nan {
namespace {

constexpr size_t kMostShares = 6;

// The arithmetic is in doubles, because a damaged recording may hold any number.
double total_of(const std::vector<Share>& shares) {
  double total = 0;
  for (const Share& share : shares) total += static_cast<double>(share.count);
  return total;
}

bool is_counted(const std::vector<Share>& shares) {
  return std::ranges::all_of(shares, [](const Share& share) { return share.count > 0; });
}

bool is_same_line(const Origin& a, const Origin& b) {
  return a.call.op == b.call.op && a.call.where.site == b.call.where.site &&
         a.call.where.phase == b.call.where.phase && a.kind == b.kind;
}

// For two origins at the same line.
Taint merged(const Taint& a, const Taint& b) {
  Taint kept = better(a, b);
  const bool is_ambiguous = a->origin != b->origin || a->is_ambiguous || b->is_ambiguous;
  if (kept->is_ambiguous == is_ambiguous) return kept;
  TaintPath path = *kept;
  path.is_ambiguous = true;
  return std::make_shared<TaintPath>(std::move(path));
}

// The first and last position that the region takes within each stretch of `period` elements.
std::pair<double, double> span_within(const Region& region, double period) {
  const double first = std::fmod(static_cast<double>(region.offset), period);
  double last = first;
  for (size_t d = 0; d < region.shape.size(); ++d) {
    const auto stride = static_cast<double>(region.strides[d]);
    if (std::fmod(stride, period) != 0) last += (static_cast<double>(region.shape[d]) - 1) * stride;
  }
  return {first, last};
}

// Two slices of one tensor are apart if they are apart within each row, for some length of row.
bool are_apart(const Region& a, const Region& b) {
  std::vector<double> periods{HUGE_VAL};
  for (const Region* region : {&a, &b}) {
    for (const int64_t stride : region->strides) {
      if (stride > 1) periods.push_back(static_cast<double>(stride));
    }
  }
  return std::ranges::any_of(periods, [&](double period) {
    const auto [a_first, a_last] = span_within(a, period);
    const auto [b_first, b_last] = span_within(b, period);
    return a_last < period && b_last < period && (a_last < b_first || b_last < a_first);
  });
}

// In doubt, the values that were dropped are those that the program has shown it knows about.
// Failing that they are the older ones, since a mask is written for the faults that come before it.
bool is_likelier_in_doubt(const Share& a, const Share& b) {
  const auto rank = [](const Share& share) {
    const Origin& origin = *share.taint->origin;
    return std::tuple(origin.is_ignored, origin.kind == Origin::Kind::Deliberate,
                      origin.was_tested || origin.is_familiar, ~origin.serial);
  };
  return rank(a) < rank(b);
}

}  // namespace

Region region_of(const TensorInfo& view) {
  Region region{view.offset, view.shape, view.strides};
  if (region.strides.size() == region.shape.size()) return region;
  region.strides.resize(region.shape.size());
  uint64_t stride = 1;
  for (size_t d = region.shape.size(); d-- > 0; stride *= region.shape[d])
    region.strides[d] = static_cast<int64_t>(stride);
  return region;
}

void Mixture::add(const Taint& taint, int64_t count) {
  is_in_doubt |= taint->is_in_doubt;
  if (taint->shares.empty()) return shares.push_back({taint, count});
  shares.insert(shares.end(), taint->shares.begin(), taint->shares.end());
}

void Mixture::keep(int64_t count) {
  const auto is_mask = [](const Share& share) {
    return share.taint->origin->kind == Origin::Kind::Deliberate;
  };
  if (shares.size() < 2 || std::ranges::all_of(shares, is_mask)) return;
  std::vector<std::vector<Share>> fitting;
  const size_t subsets =
      is_counted(shares) && shares.size() <= kMostShares ? 1U << shares.size() : 0;
  for (size_t subset = 1; subset < subsets; ++subset) {
    std::vector<Share> kept;
    for (size_t i = 0; i < shares.size(); ++i) {
      if ((subset >> i & 1) != 0) kept.push_back(shares[i]);
    }
    if (total_of(kept) == static_cast<double>(count)) fitting.push_back(std::move(kept));
  }
  if (fitting.size() == 1) {
    shares = std::move(fitting.front());
    return;
  }
  is_in_doubt = true;
  for (Share& share : shares) share.count = 0;
}

void Mixture::rescale(int64_t count) {
  const double factor = static_cast<double>(count) / total_of(shares);
  const auto scaled = [&](const Share& share) { return static_cast<double>(share.count) * factor; };
  const bool is_even = is_counted(shares) && std::ranges::all_of(shares, [&](const Share& share) {
                         return std::abs(scaled(share) - std::round(scaled(share))) < 1e-6;
                       });
  for (Share& share : shares) share.count = is_even ? std::llround(scaled(share)) : 0;
}

Taint Mixture::taint() {
  std::vector<Share> distinct;
  for (Share& share : shares) {
    const auto same = std::ranges::find_if(distinct, [&](const Share& other) {
      return is_same_line(*other.taint->origin, *share.taint->origin);
    });
    if (same == distinct.end()) {
      distinct.push_back(std::move(share));
    } else {
      const bool adds_up = same->count > 0 && share.count > 0 && same->count < INT64_MAX / 4;
      *same = {merged(same->taint, share.taint), adds_up ? same->count + share.count : 0};
    }
  }
  if (distinct.size() == 1) return distinct.front().taint;
  std::ranges::stable_sort(distinct, [&](const Share& a, const Share& b) {
    return is_in_doubt ? is_likelier_in_doubt(a, b) : better(b.taint, a.taint) != b.taint;
  });
  if (distinct.size() > kMostShares) distinct.resize(kMostShares);
  TaintPath path = *distinct.front().taint;
  path.shares = std::move(distinct);
  path.is_in_doubt = is_in_doubt;
  return std::make_shared<TaintPath>(std::move(path));
}

Taint taint_in_view(const Taint& of_storage, const TensorInfo& view, size_t kind) {
  Mixture mixture;
  mixture.add(of_storage, 0);
  std::vector<Share>& shares = mixture.shares;
  const auto& summary = view.stats.summary;
  const int64_t count = count_in(summary, kind);
  if (!view.fills_storage) {
    const Region region = region_of(view);
    const auto exact = std::ranges::find(shares, region, &Share::region);
    if (exact != shares.end()) return exact->taint;
    std::erase_if(shares, [&](const Share& share) {
      return share.region && are_apart(*share.region, region);
    });
    if (shares.empty()) return of_storage;
  } else if (const auto unknown = std::ranges::find(shares, 0, &Share::count);
             count > 0 && std::ranges::count(shares, 0, &Share::count) == 1) {
    // What the others do not account for is its part. It may have been overwritten altogether.
    unknown->count = std::llround(std::max(0.0, static_cast<double>(count) - total_of(shares)));
    if (unknown->count == 0) shares.erase(unknown);
  }
  const bool has_fewer =
      is_counted(shares) ? static_cast<double>(count) < total_of(shares) : !view.fills_storage;
  if (count > 0 && has_fewer) mixture.keep(count);
  return mixture.taint();
}

}  // namespace simple_trace::rules::nan
