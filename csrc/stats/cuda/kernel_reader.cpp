#include "stats/cuda/kernel_reader.h"

#include <algorithm>
#include <thread>

#include "stats/box.h"
#include "stats/cuda/kernel_image.h"

namespace simple_trace::stats::cuda {
namespace {

constexpr size_t kRingBytes = 4 << 20;
constexpr uint64_t kSmallestTaskBytes = 32 << 10;
constexpr uint32_t kBlocksForSuspects = 256;

// These values come from CUDA's headers, which we do not include.
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr unsigned kPortableAndMapped = 3;

const Runtime& runtime() {
  return *Runtime::get();
}

void check(int result) {
  if (result != 0) throw take_failure(result);
}

// What it takes to turn a BoxBounds into a Box, once the tensor itself may be gone.
class BoxFrame {
 public:
  explicit BoxFrame(const KernelRequest& request) {
    const StridedView& view = request.view;
    if (!request.wanted.box || !is_floating(view.scalar) || view.sizes.size() > kBoxAxes) return;
    const Walk walk = axes_of_summary(view);
    is_known_ = walk.axes().size() <= kBoxAxes;
    if (!is_known_) return;
    dimensions_ = std::ranges::copy(view.sizes, sizes_.begin()).out - sizes_.begin();
    rank_ = std::ranges::copy(walk.axes(), axes_.begin()).out - axes_.begin();
  }

  void write_to(ItemResult& outcome) const {
    for (size_t a = 0; a < kBoxAxes; ++a) outcome.sizes[a] = a < rank_ ? axes_[a].size : 0;
  }

  [[nodiscard]] std::shared_ptr<Box> box_of(const BoxBounds& bounds) const {
    if (!is_known_) return nullptr;
    std::array<Extent, kBoxAxes> extents;
    for (size_t a = 0; a < rank_; ++a) {
      extents[a] = {axes_[a].size - static_cast<int64_t>(bounds.from_end[a]),
                    static_cast<int64_t>(bounds.from_start[a]) - 1};
    }
    return std::make_shared<Box>(
        box_from({sizes_.data(), dimensions_}, {axes_.data(), rank_}, extents));
  }

 private:
  bool is_known_ = false;
  size_t dimensions_ = 0;
  size_t rank_ = 0;
  std::array<int64_t, kBoxAxes> sizes_{};
  std::array<Walk::Axis, kBoxAxes> axes_{};
};

// A tensor with a few long rows has each cut into segments, so that many blocks can read it.
struct RowPlan {
  size_t rows = 0;
  size_t segments = 0;  // of each row
  uint64_t segment_length = 0;

  static RowPlan of(const StridedView& view) {
    const auto rows = static_cast<size_t>(count_rows(view));
    const auto length = static_cast<uint64_t>(view.sizes.back());
    const uint64_t shortest = kSmallestTaskBytes / width_of(view.scalar);
    const uint64_t most = std::max<uint64_t>(1, kSharedTasks / rows);
    const uint64_t each = ((length - 1) / most / shortest + 1) * shortest;
    return {rows, (length - 1) / each + 1, std::min(each, length)};
  }
  [[nodiscard]] size_t all_segments() const { return rows * segments; }

  [[nodiscard]] std::shared_ptr<Rows> add_up(const RowSums* of_segments) const {
    auto sums = std::make_shared<Rows>(rows);
    for (size_t i = 0; i < all_segments(); ++i) {
      RowSums& row = (*sums)[i / segments];
      std::ranges::transform(row, of_segments[i], row.begin(), std::plus());
    }
    return sums;
  }
};

class KernelRead final : public PendingRead {
 public:
  struct Part {
    uint32_t request;
    Role role;
    int64_t count;
    int64_t repeats;
    bool summarised;
    RowPlan rows;  // if it has any, it has no totals
    BoxFrame frame;
  };

  using PendingRead::PendingRead;

  std::vector<Part> parts;  // one for each item; their outcomes come first, and then all the rows

 private:
  void unpack(const std::byte* contents) override {
    const auto* all = reinterpret_cast<const ItemResult*>(contents);
    const auto* rows = reinterpret_cast<const RowSums*>(all + parts.size());
    for (const Part& part : parts) {
      if (part.role == Role::Suspect && !has_bad_result) return;  // the kernel has not read them
      const ItemResult& outcome = *all++;
      const Totals added =
          part.rows.rows > 0 ? Totals{.rows = part.rows.add_up(rows)} : totals_of(outcome, part);
      rows += part.rows.all_segments();
      totals[part.request].add(added);
      has_bad_result |= part.role == Role::Result && !added.all_finite();
    }
  }

  static Totals totals_of(const ItemResult& outcome, const Part& part) {
    const Sums& sums = outcome.sums;
    constexpr long double kScale = kRangeScale;
    const auto& reals = sums.reals;
    Totals totals{.sum = reals[kSum] + reals[kLargeSum] * kScale,
                  .squares = reals[kSquares] + reals[kLargeSquares] * kScale * kScale +
                             reals[kSmallSquares] / kScale / kScale,
                  .min = reals[kMin],
                  .max = reals[kMax],
                  .nan = static_cast<int64_t>(sums.words[kNans]),
                  .posinf = static_cast<int64_t>(sums.words[kPosInfs]),
                  .neginf = static_cast<int64_t>(sums.words[kNegInfs]),
                  .hash = sums.words[kHash]};
    if (part.summarised) totals.finite = part.count - totals.nan - totals.posinf - totals.neginf;
    std::ranges::copy(sums.sketch, totals.sketch.begin());
    totals.repeat(part.repeats);
    if (!totals.all_finite()) totals.box = part.frame.box_of(outcome.bounds);
    return totals;
  }
};

bool has_vectors(const Pass& pass) {
  const auto size = static_cast<int64_t>(vector_size(width_of(pass.scalar)));
  const auto axes = pass.walk.axes();
  return !pass.negated && axes[0].stride == 1 &&
         reinterpret_cast<uintptr_t>(pass.data) % (size * width_of(pass.scalar)) == 0 &&
         std::ranges::all_of(axes.subspan(1), [&](const Walk::Axis& outer) {
           return axes[0].size % size == 0 && outer.stride % size == 0;
         });
}

template <class Visit>
void for_each_item(const KernelRequest& request, const Visit& visit) {
  for_each_pass(request.view, request.wanted, visit);
  if (request.wanted.rows) with_logical_pass(request.view, visit);
}

// Fills a launch with passes.
class LaunchBuilder {
 public:
  explicit LaunchBuilder(Launch& launch) : launch_(launch) { clear(); }

  void clear() {
    launch_.items = 0;
    first_axis_ = kMaxEntries;
    first_suspect_ = kMaxEntries;
  }

  // Returns false if it does not fit. `rows` matters only if the pass is for rows.
  bool add(const Pass& pass, Role role, const RowOutput& rows) {
    auto axes = pass.walk.axes();
    if (pass.walk.dense() && axes.size() == 1 && axes[0].index_step <= 1 && pass.first_index == 0)
      axes = {};
    if (launch_.items + 1 + axes.size() + (pass.wanted.rows ? 1 : 0) > first_axis_) return false;
    if (pass.wanted.rows) launch_.entries[--first_axis_].rows = rows;
    first_axis_ -= axes.size();
    for (size_t a = 0; a < axes.size(); ++a) {
      launch_.entries[first_axis_ + a].axis = {static_cast<uint64_t>(axes[a].size),
                                               static_cast<uint64_t>(axes[a].stride),
                                               static_cast<uint64_t>(axes[a].index_step)};
    }
    const auto flag = [](bool on, WorkItem::Flag bit) { return on ? bit : 0; };
    if (role == Role::Suspect) first_suspect_ = std::min(first_suspect_, launch_.items);
    launch_.entries[launch_.items++].item = {
        .data = pass.data,
        .count = static_cast<uint64_t>(pass.walk.count()),
        .scalar = pass.scalar,
        .flags = static_cast<uint8_t>(flag(pass.wanted.summary, WorkItem::kSummarised) |
                                      flag(pass.wanted.hash, WorkItem::kHashed) |
                                      flag(pass.wanted.sketch, WorkItem::kSketched) |
                                      flag(pass.negated, WorkItem::kNegated) |
                                      flag(pass.first_index == 1, WorkItem::kImaginary) |
                                      flag(has_vectors(pass), WorkItem::kVectors) |
                                      flag(role == Role::Result, WorkItem::kResult) |
                                      flag(pass.wanted.rows, WorkItem::kRows)),
        .first_axis = static_cast<uint8_t>(first_axis_),
        .rank = static_cast<uint8_t>(axes.size())};
    return true;
  }

  // The split depends only on the sizes, so the statistics are the same on every GPU.
  void split_into_tasks() {
    const std::span items(launch_.entries, launch_.items);
    const size_t others = std::min(first_suspect_, launch_.items);
    launch_.tasks = 0;
    share_tasks(items.first(others));
    launch_.first_suspect_task = launch_.tasks;
    share_tasks(items.subspan(others));
  }

 private:
  void share_tasks(std::span<Launch::Entry> items) {
    const auto bytes_of = [](const WorkItem& item) { return item.count * width_of(item.scalar); };
    uint64_t bytes = 0;
    for (const Launch::Entry& entry : items) bytes += bytes_of(entry.item);
    const uint64_t task_bytes =
        (bytes / kSharedTasks / kSmallestTaskBytes + 1) * kSmallestTaskBytes;
    for (Launch::Entry& entry : items) {
      entry.item.first_task = launch_.tasks;
      entry.item.tasks = (bytes_of(entry.item) - 1) / task_bytes + 1;
      launch_.tasks += entry.item.tasks;
    }
  }

  Launch& launch_;
  uint32_t first_axis_ = 0;
  uint32_t first_suspect_ = 0;
};

}  // namespace

KernelReader::KernelReader(int device) : device_(device) {
  if (Runtime::get() == nullptr)
    throw std::runtime_error("the CUDA runtime or driver lacks a function");
  int major = 0;
  int minor = 0;
  check(runtime().device_attribute(&major, kComputeCapabilityMajor, device));
  check(runtime().device_attribute(&minor, kComputeCapabilityMinor, device));
  image_ = cached_kernel(10 * major + minor);
  function_in_this_context();

  // Avoid torch's allocators, as the program may rely on their statistics and reuse of blocks.
  void* memory = nullptr;
  check(runtime().allocate(&memory, kScratchAreas * sizeof(Scratch)));
  scratch_ = static_cast<Scratch*>(memory);
  const int result = runtime().allocate_on_host(&memory, kRingBytes, kPortableAndMapped);
  if (result != 0) runtime().free(scratch_);
  check(result);
  ring_.emplace(std::span(static_cast<std::byte*>(memory), kRingBytes));
}

void* KernelReader::function_in_this_context() {
  void* context = nullptr;
  check(runtime().current_context(&context));
  if (context == nullptr) {  // this thread has yet to use the device
    check(runtime().set_device(device_));
    check(runtime().current_context(&context));
  }
  const std::lock_guard lock(mutex_);
  if (const auto found = functions_.find(context); found != functions_.end()) return found->second;
  void* module = nullptr;
  void* function = nullptr;
  check(runtime().load_module(&module, image_.data()));
  check(runtime().find_function(&function, module, kKernelName));
  return functions_[context] = function;
}

KernelReader::Area& KernelReader::claim_area(NativeStream stream) {
  const auto is_free = [&](const Area& area) {
    return area.users == 0 && (!area.last || ring_->ready(*area.last));
  };
  const auto deadline = std::chrono::steady_clock::now() + ResultRing::kPatience;
  while (std::chrono::steady_clock::now() < deadline) {
    std::unique_lock lock(mutex_);
    auto* area = std::ranges::find(areas_, std::optional(stream), &Area::stream);
    if (area == areas_.end()) area = std::ranges::find_if(areas_, is_free);
    if (area != areas_.end()) {
      std::tie(area->stream, area->claimed_at) = std::pair(stream, ops_.load());
      ++area->users;
      return *area;
    }
    const auto oldest = std::ranges::min_element(areas_, {}, &Area::claimed_at)->last;
    lock.unlock();
    if (oldest && !ring_->wait(*oldest, Wait::InOp)) break;
    std::this_thread::yield();  // another thread may be launching with that area
  }
  throw CudaError(Gap::NeverArrived, "too many streams are busy");
}

class KernelReader::AreaInUse {
 public:
  AreaInUse(KernelReader& reader, NativeStream stream)
      : area(reader.claim_area(stream)), reader_(reader), launching_(area.launching) {}
  ~AreaInUse() {
    const std::lock_guard lock(reader_.mutex_);
    --area.users;
    if (launched) area.last = std::move(launched);
  }
  AreaInUse(const AreaInUse&) = delete;
  AreaInUse& operator=(const AreaInUse&) = delete;

  Area& area;
  std::shared_ptr<PendingRead> launched;

 private:
  KernelReader& reader_;
  std::lock_guard<std::mutex> launching_;
};

std::shared_ptr<PendingRead> KernelReader::read(std::span<const KernelRequest> requests,
                                                NativeStream stream,
                                                std::function<bool(Wait)> finish_stream) {
  const auto pending = std::make_shared<KernelRead>(requests.size());
  pending->stream = {reinterpret_cast<uintptr_t>(stream), std::move(finish_stream)};
  pending->parts.reserve(requests.size());
  size_t bytes = 0;
  for (uint32_t i = 0; i < requests.size(); ++i) {
    const BoxFrame frame(requests[i]);
    for_each_item(requests[i], [&](const Pass& pass) {
      const RowPlan rows = pass.wanted.rows ? RowPlan::of(requests[i].view) : RowPlan{};
      pending->parts.push_back(
          {i, requests[i].role, pass.walk.count(), pass.repeats, pass.wanted.summary, rows, frame});
      bytes += sizeof(ItemResult) + rows.all_segments() * sizeof(RowSums);
    });
  }

  AreaInUse in_use(*this, stream);
  const auto address = ring_->expect(pending, bytes);
  if (!address) return pending;
  Area& area = in_use.area;
  Launch parameters;
  parameters.scratch = scratch_ + (&area - areas_.data());
  parameters.results = reinterpret_cast<ItemResult*>(address->contents);
  for (size_t i = 0; i < pending->parts.size(); ++i)
    pending->parts[i].frame.write_to(parameters.results[i]);
  parameters.stamp = nullptr;
  parameters.stamp_value = ResultRing::kStamp;
  parameters.op = ++ops_;
  try {
    if (!area.zeroed) check(runtime().fill(parameters.scratch, 0, sizeof(Counters), stream));
    area.zeroed = true;
    LaunchBuilder plan(parameters);
    auto* next_sums = reinterpret_cast<float*>(parameters.results + pending->parts.size());
    for (const KernelRequest& request : requests) {
      RowOutput rows{};
      if (request.wanted.rows) {
        const RowPlan split = RowPlan::of(request.view);
        rows = {static_cast<uint64_t>(request.view.sizes.back()), split.segment_length, next_sums};
        next_sums += split.all_segments() * kRowSums;
      }
      for_each_item(request, [&](const Pass& pass) {
        while (!plan.add(pass, request.role, rows)) {
          plan.split_into_tasks();
          launch(parameters, stream);
          parameters.results += parameters.items;
          plan.clear();
        }
      });
    }
    parameters.stamp = address->stamp;
    plan.split_into_tasks();
    launch(parameters, stream);
  } catch (const CudaError& failure) {
    ring_->lose(*pending, failure.gap);
    throw;
  }
  return in_use.launched = pending;
}

void KernelReader::launch(Launch& parameters, NativeStream stream) {
  const uint32_t blocks = parameters.first_suspect_task > 0
                              ? parameters.first_suspect_task
                              : std::min(parameters.tasks, kBlocksForSuspects);
  void* addresses[] = {&parameters};
  check(runtime().launch(function_in_this_context(), blocks, 1, 1, kThreads, 1, 1, 0, stream,
                         addresses, nullptr));
}

}  // namespace simple_trace::stats::cuda
