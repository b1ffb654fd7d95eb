#pragma once

#include <vector>

#include "rules/nan/origin.h"

// A tensor may hold NaN from several origins, of which the program later drops some. The statistics
// do not say where in a tensor the values are, so origins are told apart by how many values each
// has, and by the views that they were written to.
namespace simple_trace::rules::nan {

Region region_of(const TensorInfo& view);

struct Mixture {
  std::vector<Share> shares;
  bool is_in_doubt = false;

  // `count` is how many values the taint stands for, or 0 if that is unknown.
  void add(const Taint& taint, int64_t count);
  // Some of the values were dropped, and `count` are left.
  void keep(int64_t count);
  // The values were spread out or added up, and there are now `count`.
  void rescale(int64_t count);
  [[nodiscard]] Taint taint();
};

// The taint of the values in one view of a storage. `kind` is the one that `of_storage` is for.
Taint taint_in_view(const Taint& of_storage, const TensorInfo& view, size_t kind);

}  // namespace simple_trace::rules::nan
