// One device's tensors in a step, and the scalar work that comes before their update.
#pragma once

#include <new>
#include <vector>

#include "optim/gradients.h"
#include "optim/moments.h"
#include "optim/rule.h"

namespace apex::optim {

template <class R>
struct Group {
  Scalar lr;
  Scalar count;  // for tensors that keep none of their own
  typename R::Options options;
};

// A tensor's scalar state.
struct Counters {
  float* count;  // may be null
  void* statistic;
  int32_t group;
  DType statistic_dtype;
  DType math_dtype;
};

template <class R>
struct Batch {
  using Row = multi_tensor::Row<kFirstMoment + R::kMoments>;

  std::vector<Group<R>> groups;
  std::vector<Row> rows;
  std::vector<Counters> counters;  // one per row, in ascending order of group
  // Whether narrow moments are in a format of moments.h. amp_C's are merely narrow.
  bool compact = false;
  std::vector<BFloat16*> scales;  // [blocks][2], at the place of each row with 8-bit moments

  // Set where rows are shards. Returns a function that turns their norms, [rows][terms], into those
  // of whole tensors, and has all its memory already.
  std::function<std::function<void()>(double* norms, int terms, TensorNorm kind)> prepare_join;

  void reserve(size_t tensors) {
    rows.reserve(tensors);
    counters.reserve(tensors);
  }

  // Puts the next row that has no counters yet in the last group.
  void add_counters(float* count, const Statistic& statistic = {}) {
    const DType math_dtype = rows[counters.size()].math_dtype();
    const int32_t group = static_cast<int32_t>(groups.size()) - 1;
    counters.emplace_back(count, statistic.data, group, statistic.dtype, math_dtype);
  }

  [[nodiscard]] std::vector<multi_tensor::Row<1>> grads() const {
    std::vector<multi_tensor::Row<1>> list(rows.size());
    std::ranges::transform(rows, list.begin(), [](const Row& row) { return row.operands(kGrad); });
    return list;
  }

  [[nodiscard]] bool needs(TensorNorm norm) const {
    return std::ranges::any_of(
        groups, [&](const Group<R>& group) { return R::tensor_norm(group.options) == norm; });
  }
};

// All that the update needs to know about one tensor.
template <class R, class T>
struct alignas(16) Plan {
  T grad_factor;
  typename R::template Formula<T> formula;
  Dither dither;
};

template <class R>
struct alignas(16) PlanSlot {
  bool skip;
  union {
    Plan<R, float> fp32;
    Plan<R, double> fp64;
  };
};

template <class R, size_t kBytes>
struct Prepare {
  static constexpr int kMaxGroups = kBytes / 4 / sizeof(Group<R>);
  static constexpr int kMaxTensors =
      (kBytes - kMaxGroups * sizeof(Group<R>) - sizeof(Gradients) - 16) / sizeof(Counters);

  Gradients gradients;
  PlanSlot<R>* plans;
  int first_row;
  int first_group;
  Group<R> groups[kMaxGroups];
  Counters counters[kMaxTensors];

  APEX_HD void operator()(int item) const {
    const int row = first_row + item;
    const Counters& tensor = counters[item];
    const Group<R>& group = groups[tensor.group - first_group];
    const bool skip = gradients.skips();
    if (row == 0 && gradients.skipped != nullptr) *gradients.skipped = skip ? 1 : 0;
    plans[row].skip = skip;
    if (skip) return;

    const double clip = gradients.clip_factor();
    const TensorNorm norm = R::tensor_norm(group.options);
    const double* norms = norm == TensorNorm::kL2 ? gradients.l2_norms : gradients.max_norms;
    const double count = tensor.count != nullptr ? ++*tensor.count : group.count.get();
    const Step step{.lr = group.lr.get(),
                    .count = static_cast<int64_t>(count),
                    .grad_norm = norm == TensorNorm::kNone ? 0 : norms[row] * clip,
                    .statistic = {tensor.statistic, tensor.statistic_dtype}};
    dispatch_math(tensor.math_dtype, [&]<class T>(Type<T>) {
      // Both members of the union start here.
      new (&plans[row].fp32) Plan<R, T>{static_cast<T>(gradients.unscale.get() * clip),
                                        {group.options, step},
                                        Dither(step.count)};
    });
  }

  // Runs on as many rows as fit, from `row` on, and returns the next.
  template <class Backend>
  static int run(const Backend& backend, const Batch<R>& batch, const Gradients& gradients,
                 PlanSlot<R>* plans, int row) {
    Prepare task;
    static_assert(sizeof(task) <= kBytes);
    task.gradients = gradients;
    task.plans = plans;
    task.first_row = row;
    task.first_group = batch.counters[row].group;
    int size = 0;
    while (row < std::ssize(batch.rows) && size < kMaxTensors &&
           batch.counters[row].group < task.first_group + kMaxGroups) {
      task.counters[size++] = batch.counters[row++];
    }
    const auto groups = batch.groups.begin();
    std::copy(groups + task.first_group, groups + batch.counters[row - 1].group + 1, task.groups);
    multi_tensor::run_each(backend, task, size);
    return row;
  }
};

// Fills in the per-tensor norms that the rule asks for, and the L2 ones if `each`. The L2 norm of
// all the batch's unscaled gradients goes to `total`, if that is not null.
template <class R, class Backend>
void measure(const Backend& backend, const Batch<R>& batch, Gradients& gradients, void* total,
             DType total_dtype, bool each = false) {
  const auto run = [&]<class Norm>(Type<Norm>, bool per_row, void* whole) -> double* {
    if (!per_row && whole == nullptr) return nullptr;
    double* norms =
        per_row ? backend.scratch.template allocate<double>(batch.rows.size()) : nullptr;
    multi_tensor::measure<Norm>(backend, batch.grads(), gradients.unscale,
                                {.per_row = norms,
                                 .total = whole,
                                 .total_dtype = total_dtype,
                                 .overflow = gradients.overflow});
    return norms;
  };
  gradients.l2_norms =
      run(Type<multi_tensor::L2Norm>{}, each || batch.needs(TensorNorm::kL2), total);
  gradients.max_norms = run(Type<multi_tensor::MaxNorm>{}, batch.needs(TensorNorm::kMax), nullptr);
}

// Makes the per-tensor norms that measure() has filled in those of whole tensors.
template <class R>
void join_norms(const Batch<R>& batch, const Gradients& gradients) {
  if (batch.needs(TensorNorm::kL2)) batch.prepare_join(gradients.l2_norms, 1, TensorNorm::kL2)();
  if (batch.needs(TensorNorm::kMax)) batch.prepare_join(gradients.max_norms, 1, TensorNorm::kMax)();
}

// Advances the step counts.
template <class R, class Backend>
void prepare(const Backend& backend, const Batch<R>& batch, const Gradients& gradients,
             PlanSlot<R>* plans) {
  using Small = Prepare<R, multi_tensor::kSmallLaunchBytes>;
  using Large = Prepare<R, multi_tensor::kLargeLaunchBytes>;
  for (int row = 0; row < std::ssize(batch.rows);) {
    const bool few = std::ssize(batch.rows) - row <= Small::kMaxTensors &&
                     std::ssize(batch.groups) - batch.counters[row].group <= Small::kMaxGroups;
    row = few ? Small::run(backend, batch, gradients, plans, row)
              : Large::run(backend, batch, gradients, plans, row);
  }
}

}  // namespace apex::optim
