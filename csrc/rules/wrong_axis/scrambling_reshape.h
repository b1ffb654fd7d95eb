#pragma once

#include <ranges>
#include <set>

#include "check/rule.h"
#include "report/value_text.h"

namespace simple_trace::rules {

// Finds a reshape that stands where a permutation was meant.
class ScramblingReshape final : public Rule {
 public:
  explicit ScramblingReshape(const Context& context) : Rule(context) {
    subscribe(events().ran_forward.of(Fact::Reshapes), &ScramblingReshape::ran_forward);
  }

 private:
  void ran_forward(const Call& call) {
    const TensorInfo* from = model::tensor_in(call.arguments, 0);
    const TensorInfo* to = model::tensor_in(call.results, 0);
    // Cutting a matrix into other rows often swaps its sizes by chance.
    if (from == nullptr || to == nullptr || to->shape.size() < 3 ||
        from->shape.size() != to->shape.size() ||
        !std::ranges::is_permutation(from->shape, to->shape) || !is_users(*call.where.site))
      return;
    // So does splitting or joining heads, as in [length, batch, heads * size].
    const auto [least, most] = std::minmax(to->shape[1], to->shape[2]);
    if (to->shape.size() == 3 && to->shape[0] == from->shape[0] && least > 0 && most % least == 0)
      return;
    const auto without_ones = std::views::filter([](int64_t size) { return size != 1; });
    if (std::ranges::equal(from->shape | without_ones, to->shape | without_ones) ||
        to->elements() == 0 || !reported_.insert(call.where.site).second)
      return;
    Finding finding = finding_at(
        false, op_title(call) + " reorders the sizes but not the values, which scrambles them",
        call);
    finding.add("measured", fmt::format("{} becomes {}", shape_text(*from), shape_text(*to)));
    finding.add("fix", "Move dimensions with permute() or transpose().");
    report(std::move(finding));
  }

  std::set<const Site*> reported_;
};

}  // namespace simple_trace::rules
