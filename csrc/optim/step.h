// One optimizer step on one device, for any rule:
//   measure  reads the gradients, if a norm is needed
//   prepare  does each tensor's scalar work: skipping, its step count, the formula's constants
//   update   applies the formula to every element
#pragma once

#include <new>
#include <vector>

#include "optim/gradients.h"
#include "optim/master_weights.h"
#include "optim/rule.h"

namespace apex::optim {

using multi_tensor::Access, multi_tensor::signature;
using multi_tensor::kBF16, multi_tensor::kF16, multi_tensor::kF32;
using enum multi_tensor::Access;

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

  // Set where rows are shards. Turns their norms, [rows][terms], into those of whole tensors.
  std::function<void(double* norms, int terms, TensorNorm kind)> join_shards;

  void reserve(size_t tensors) {
    rows.reserve(tensors);
    counters.reserve(tensors);
  }

  // Adds a tensor to the last group.
  void add(const Row& row, float* count, const Statistic& statistic) {
    rows.push_back(row);
    const int32_t group = static_cast<int32_t>(groups.size()) - 1;
    counters.push_back({count, statistic.data, group, statistic.dtype, row.math_dtype()});
  }

  [[nodiscard]] std::vector<multi_tensor::Row<1>> grads() const {
    std::vector<multi_tensor::Row<1>> list(rows.size());
    std::ranges::transform(rows, list.begin(), [](const Row& row) { return row.operand(kGrad); });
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
};

template <class R>
struct alignas(16) PlanSlot {
  bool skip;
  union {
    Plan<R, float> fp32;
    Plan<R, double> fp64;
  };
};

template <class R>
struct Prepare {
  static constexpr int kMaxGroups = 96;
  static constexpr int kMaxTensors =
      (multi_tensor::kMaxTaskBytes - kMaxGroups * sizeof(Group<R>)) / sizeof(Counters);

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
      new (&plans[row].fp32)
          Plan<R, T>{static_cast<T>(gradients.unscale.get() * clip), {group.options, step}};
    });
  }
};

// The base of an op that follows the plans.
template <class R, Access... kAccess>
struct RuleOp : multi_tensor::Elementwise<kAccess...> {
  // Gradient, weight and companion; the moments are fp32.
  using FastTypes =
      multi_tensor::Signatures<signature(kF32, kF32, kF16), signature(kBF16, kBF16, DType::kBits16),
                               signature(kF32, kBF16, DType::kBits16), signature(kF16, kF16, kF32),
                               signature(kF32, kF16, kF32), signature(kF16, kF32, kF16),
                               signature(kBF16, kF32, kBF16)>;

  const PlanSlot<R>* plans;

  template <class T>
  [[nodiscard]] APEX_HD bool skips(int row) const {
    return plans[row].skip;
  }

  template <class T>
  [[nodiscard]] APEX_HD Plan<R, T> plan_of(int row) const {
    if constexpr (std::same_as<T, float>) {
      return plans[row].fp32;
    } else {
      return plans[row].fp64;
    }
  }
};

template <class R, class = std::make_index_sequence<R::kMoments>>
struct Update;

template <class R, size_t... kMoment>
struct Update<R, std::index_sequence<kMoment...>>
    : RuleOp<R, kRead, kUpdate, kOptionalUpdate,
             (kMoment + 1 == R::kMoments ? kOptionalUpdate : kUpdate)...> {
  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    join_weights(tile);
    tile.each([plan = this->template plan_of<T>(tile.row)](T grad, T& weight, T&, auto&... moments) {
      // On copies: a CPU would read through each reference again after every write.
      T copies[] = {moments..., weight};
      plan.formula(grad * plan.grad_factor, copies[R::kMoments], copies[kMoment]...);
      weight = copies[R::kMoments];
      ((moments = copies[kMoment]), ...);
    });
    split_weights(tile);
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

// Advances the step counts, so everything that can fail must come before it.
template <class R, class Backend>
const PlanSlot<R>* prepare(const Backend& backend, const Batch<R>& batch,
                           const Gradients& gradients) {
  const auto rows = static_cast<int>(batch.rows.size());
  Prepare<R> task;
  task.gradients = gradients;
  task.plans = backend.scratch.template allocate<PlanSlot<R>>(rows);
  for (int row = 0; row < rows;) {
    task.first_row = row;
    task.first_group = batch.counters[row].group;
    int size = 0;
    while (row < rows && size < task.kMaxTensors &&
           batch.counters[row].group < task.first_group + task.kMaxGroups) {
      task.counters[size++] = batch.counters[row++];
    }
    const auto groups = batch.groups.begin();
    std::copy(groups + task.first_group, groups + batch.counters[row - 1].group + 1, task.groups);
    multi_tensor::run_each(backend, task, size);
  }
  return task.plans;
}

template <class R, class Backend>
void update(const Backend& backend, const Batch<R>& batch, const Gradients& gradients) {
  if (batch.join_shards) {
    if (batch.needs(TensorNorm::kL2)) batch.join_shards(gradients.l2_norms, 1, TensorNorm::kL2);
    if (batch.needs(TensorNorm::kMax)) batch.join_shards(gradients.max_norms, 1, TensorNorm::kMax);
  }
  multi_tensor::apply(backend, Update<R>{{{}, prepare(backend, batch, gradients)}}, batch.rows);
}

}  // namespace apex::optim
