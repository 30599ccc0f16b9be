// One optimizer step on one device, for any rule:
//   measure  reads the gradients, if a norm is needed
//   prepare  does each tensor's scalar work: skipping, its step count, the formula's constants
//   update   applies the formula to every element
#pragma once

#include <new>
#include <vector>

#include "optim/gradients.h"
#include "optim/moments.h"
#include "optim/rule.h"

namespace apex::optim {

using multi_tensor::Access, multi_tensor::signature, multi_tensor::Signature,
    multi_tensor::Signatures;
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
  // Whether narrow moments are in a format of moments.h. amp_C's are merely narrow.
  bool compact = false;
  std::vector<BFloat16*> scales;  // [2][blocks], at the place of each row with 8-bit moments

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
      new (&plans[row].fp32) Plan<R, T>{static_cast<T>(gradients.unscale.get() * clip),
                                        {group.options, step},
                                        Dither(step.count)};
    });
  }
};

// The usual gradients, weights and companions, with moments in kMoment and any scales in bf16.
template <DType kMoment, Signature... kMore>
using UsualTypes =
    Signatures<signature(kF32, kF32, kF16, kMoment, kMoment, kMoment, kBF16, kBF16),
               signature(kBF16, kBF16, DType::kBits16, kMoment, kMoment, kMoment, kBF16, kBF16),
               signature(kF32, kBF16, DType::kBits16, kMoment, kMoment, kMoment, kBF16, kBF16),
               signature(kF16, kF16, kF32, kMoment, kMoment, kMoment, kBF16, kBF16), kMore...>;

// With fp32 moments there are amp_C's forms too.
template <Signature... kMore>
using PlainTypes = UsualTypes<kF32, signature(kF32, kF16, kF32), signature(kF16, kF32, kF16),
                              signature(kBF16, kF32, kBF16), kMore...>;

// The base of an op that follows the plans.
template <class R, Access... kAccess>
struct RuleOp : multi_tensor::Elementwise<kAccess...> {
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

template <class R, class Format, Access kLast, class = std::make_index_sequence<R::kMoments>>
struct UpdateOperands;

template <class R, class Format, Access kLast, size_t... kMoment>
struct UpdateOperands<R, Format, kLast, std::index_sequence<kMoment...>>
    : RuleOp<R, kRead, kUpdate, kOptionalUpdate,
             (kMoment + 1 == R::kMoments ? kLast : kUpdate)...> {};

template <class R, Access kLast, size_t... kMoment>
struct UpdateOperands<R, Int8Moments, kLast, std::index_sequence<kMoment...>>
    : RuleOp<R, kRead, kUpdate, kOptionalUpdate,
             (kMoment + 1 == R::kMoments ? kLast : kUpdate) | kBytes..., kUpdate | kPerBlock,
             kUpdate | kPerBlock> {};

// kLast is the last moment's access. The compact formats are short of registers, so they have
// separate kernels for rows with it and rows without.
template <class R, class Format, Access kLast>
struct Update : UpdateOperands<R, Format, kLast> {
  static constexpr bool kIsPlain = std::same_as<Format, PlainMoments>;
  static constexpr bool kTakesFp64 = kIsPlain;
  static constexpr int kElements = kIsPlain ? 4 : 8;
  static constexpr int kMinBlocks = Format::kDType == DType::kBits8 ? 7 : 0;  // 5% ahead of 5 or 8
  using FastTypes = std::conditional_t<kIsPlain, PlainTypes<>, UsualTypes<Format::kDType>>;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    const Plan<R, T> plan = this->template plan_of<T>(tile.row);
    join_weights(tile);
    Format::template decode<R::kMoments>(tile);
    if (leaves_last_out(tile)) {
      follow(tile, plan, std::make_integer_sequence<int, R::kFewestMoments>{});
    } else {
      follow(tile, plan, std::make_integer_sequence<int, R::kMoments>{});
    }
    Format::template encode<R::kMoments>(tile, plan.dither);
    split_weights(tile);
  }

 private:
  // A GPU has arithmetic to spare for an absent moment, and would rather not hold the code twice.
  template <class Tile>
  APEX_HD static bool leaves_last_out(const Tile& tile) {
    return kLast == kUnused ||
           (Tile::kOnCpu && tile.dtype(kFirstMoment + R::kMoments - 1) == DType::kAbsent);
  }

  template <class Tile, class T, int... kMoment>
  APEX_HD static void follow(Tile& tile, const Plan<R, T>& plan,
                             std::integer_sequence<int, kMoment...> /*moments*/) {
    tile.each([plan](T grad, T& weight, T&, auto&... rest) {
      // On copies: a CPU would read through each reference again after every write.
      T* const moments[] = {&rest...};
      T copies[] = {weight, *moments[kMoment]...};
      plan.formula(grad * plan.grad_factor, copies[0], copies[1 + kMoment]...);
      weight = copies[0];
      ((*moments[kMoment] = copies[1 + kMoment]), ...);
    });
  }
};

template <class R>
using PlainUpdate = Update<R, PlainMoments, kOptionalUpdate>;
template <class R, Access kLast>
using BFloat16Update = Update<R, BFloat16Moments, kLast>;
template <class R, Access kLast>
using Int8Update = Update<R, Int8Moments, kLast>;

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

// Updates the rows that are for this op. The others stay in the list as empty ones, so that each
// row's place is still that of its plan.
template <class Format, Access kLast, class R, class Backend>
void update_format(const Backend& backend, const Batch<R>& batch, const PlanSlot<R>* plans) {
  using Op = Update<R, Format, kLast>;
  const auto fits = [](const typename Batch<R>::Row& row) {
    const DType first = row.dtype[kFirstMoment];
    if (first != kBF16 && first != DType::kBits8) return Op::kIsPlain;
    const bool lacks_last = row.dtype[kFirstMoment + R::kMoments - 1] == DType::kAbsent;
    return first == Format::kDType && lacks_last == (kLast == kUnused);
  };
  if (std::ranges::none_of(batch.rows, fits)) return;
  std::vector<multi_tensor::Row<Op::kOperands>> rows(batch.rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!fits(batch.rows[i])) continue;
    if constexpr (std::same_as<Format, Int8Moments>) {
      rows[i] = Int8Moments::with_scales(batch.rows[i], batch.scales[i]);
    } else {
      rows[i] = batch.rows[i];
    }
  }
  multi_tensor::apply(backend, Op{{{{}, plans}}}, rows);
}

template <class R, class Backend>
void update(const Backend& backend, const Batch<R>& batch, const Gradients& gradients) {
  if (batch.join_shards) {
    if (batch.needs(TensorNorm::kL2)) batch.join_shards(gradients.l2_norms, 1, TensorNorm::kL2);
    if (batch.needs(TensorNorm::kMax)) batch.join_shards(gradients.max_norms, 1, TensorNorm::kMax);
  }
  const PlanSlot<R>* plans = prepare(backend, batch, gradients);
  if (!batch.compact)
    return multi_tensor::apply(backend, PlainUpdate<R>{{{{}, plans}}}, batch.rows);
  update_format<PlainMoments, kOptionalUpdate>(backend, batch, plans);
  if constexpr (R::kNarrowestMoments != kF32)
    update_format<BFloat16Moments, kUpdate>(backend, batch, plans);
  if constexpr (R::kNarrowestMoments == DType::kBits8) {
    update_format<BFloat16Moments, kUnused>(backend, batch, plans);
    update_format<Int8Moments, kUpdate>(backend, batch, plans);
    update_format<Int8Moments, kUnused>(backend, batch, plans);
  }
}

}  // namespace apex::optim
