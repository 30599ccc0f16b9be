// One optimizer step on one device, for any rule:
//   measure  (batch.h) reads the gradients, if a norm is needed
//   prepare  (batch.h) does each tensor's scalar work: skipping, its count, the formula's constants
//   update   applies the formula to every element
#pragma once

#include <memory>

#include "optim/batch.h"

namespace apex::optim {

using multi_tensor::Access, multi_tensor::signature, multi_tensor::Signature,
    multi_tensor::Signatures;
using multi_tensor::kBF16, multi_tensor::kF16, multi_tensor::kF32;
using enum multi_tensor::Access;

// The usual gradients, weights and companions, with moments in kMoment and any scales in bf16.
template <DType kMoment, Signature... kMore>
using UsualTypes =
    Signatures<signature(kF32, kF32, kF16, kMoment, kMoment, kMoment, kBF16, kBF16),
               signature(kBF16, kBF16, DType::kBits16, kMoment, kMoment, kMoment, kBF16, kBF16),
               signature(kF32, kBF16, DType::kBits16, kMoment, kMoment, kMoment, kBF16, kBF16),
               signature(kF16, kF16, kF32, kMoment, kMoment, kMoment, kBF16, kBF16), kMore...>;

// With amp_C's forms too: rounded copies of fp32 weights, and all in 16 bits.
template <Signature... kMore>
using PlainTypes =
    UsualTypes<kF32, signature(kF32, kF16, kF32), signature(kF16, kF32, kF16),
               signature(kBF16, kF32, kBF16), signature(kF16, kF16, kF32, kF16, kF16),
               signature(kBF16, kBF16, DType::kBits16, kBF16, kBF16), kMore...>;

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

template <class R, class Format, Access kLast, Access kGradAccess,
          class = std::make_index_sequence<R::kMoments>>
struct UpdateOperands;

template <class R, class Format, Access kLast, Access kGradAccess, size_t... kMoment>
struct UpdateOperands<R, Format, kLast, kGradAccess, std::index_sequence<kMoment...>>
    : RuleOp<R, kGradAccess, kUpdate, kOptionalUpdate,
             (kMoment + 1 == R::kMoments ? kLast : kUpdate)...> {};

template <class R, Access kLast, size_t... kMoment>
struct UpdateOperands<R, Int8Moments, kLast, kRead, std::index_sequence<kMoment...>>
    : RuleOp<R, kRead, kUpdate, kOptionalUpdate,
             (kMoment + 1 == R::kMoments ? kLast : kUpdate) | kBytes..., kUpdate | kPerBlock,
             kUpdate | kPerBlock> {};

// kLast is the last moment's access. The compact formats are short of registers, so they have
// separate kernels for rows with it and rows without. Gradients that are written are left unscaled.
template <class R, class Format, Access kLast, Access kGradAccess = kRead>
struct Update : UpdateOperands<R, Format, kLast, kGradAccess> {
  static constexpr bool kIsPlain = std::same_as<Format, PlainMoments>;
  static constexpr bool kTakesFp64 = kIsPlain;
  static constexpr int kElements = kIsPlain ? 4 : 8;
  static constexpr int kMinBlocks = Format::kDType == DType::kBits8 ? 7 : 0;  // 5% ahead of 5 or 8
  static constexpr unsigned kSinglePassLacks =
      kIsPlain
          ? 1U << kCompanion | ((1U << R::kMoments) - (1U << R::kFewestMoments)) << kFirstMoment
          : 0;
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
    tile.each([plan](T& grad, T& weight, T&, auto&... rest) {
      // On copies: a CPU would read through each reference again after every write.
      T* const moments[] = {&rest...};
      T copies[] = {weight, *moments[kMoment]...};
      const T unscaled = grad * plan.grad_factor;
      plan.formula(unscaled, copies[0], copies[1 + kMoment]...);
      if constexpr (kGradAccess == kUpdate) grad = unscaled;
      weight = copies[0];
      ((*moments[kMoment] = copies[1 + kMoment]), ...);
    });
  }
};

template <class R>
using PlainUpdate = Update<R, PlainMoments, kOptionalUpdate>;
template <class R>
using UnscalingUpdate = Update<R, PlainMoments, kUnused, kUpdate>;
template <class R, Access kLast>
using BFloat16Update = Update<R, BFloat16Moments, kLast>;
template <class R, Access kLast>
using Int8Update = Update<R, Int8Moments, kLast>;

// A bit for each kind of update op.
constexpr unsigned format_bit(DType moments, bool lacks_last) {
  if (moments != kBF16 && moments != DType::kBits8) return 1;
  return (moments == kBF16 ? 2U : 8U) << (lacks_last ? 1 : 0);
}

template <int N>
unsigned format_bit(const multi_tensor::Row<N>& row) {
  return format_bit(row.dtype[kFirstMoment], row.dtype[N - 1] == DType::kAbsent);
}

// Updates the rows that are for this op; `formats` has the bits of all rows. The others stay in the
// list as empty ones, so that each row's place is still that of its plan.
template <class Format, Access kLast, class R, class Backend>
void update_format(const Backend& backend, const Batch<R>& batch, const PlanSlot<R>* plans,
                   unsigned formats) {
  using Op = Update<R, Format, kLast>;
  constexpr bool kHasScales = std::same_as<Format, Int8Moments>;
  constexpr unsigned kBit = format_bit(Format::kDType, kLast == kUnused);
  if ((formats & kBit) == 0) return;
  const Op op{{{{}, plans}}};
  if constexpr (!kHasScales) {
    if (formats == kBit) return multi_tensor::apply(backend, op, batch.rows);
  }
  const size_t count = batch.rows.size();
  const auto rows = std::make_unique_for_overwrite<multi_tensor::Row<Op::kOperands>[]>(count);
  for (size_t i = 0; i < count; ++i) {
    if (format_bit(batch.rows[i]) != kBit) {
      rows[i] = {};
    } else if constexpr (kHasScales) {
      rows[i] = Int8Moments::with_scales(batch.rows[i], batch.scales[i]);
    } else {
      rows[i] = batch.rows[i];
    }
  }
  multi_tensor::apply(backend, op, {rows.get(), count});
}

// Takes all the memory that it needs when it is built, so that running out changes nothing.
template <class R>
class Updater {
 public:
  template <class Backend>
  Updater(const Backend& backend, const Batch<R>& batch)
      : batch_(batch), plans_(backend.scratch.template allocate<PlanSlot<R>>(batch.rows.size())) {}

  template <class Backend>
  void run(const Backend& backend, const Gradients& gradients) const {
    prepare(backend, batch_, gradients, plans_);
    if (!batch_.compact)
      return multi_tensor::apply(backend, PlainUpdate<R>{{{{}, plans_}}}, batch_.rows);
    unsigned formats = 0;
    for (const auto& row : batch_.rows) formats |= format_bit(row);
    update_format<PlainMoments, kOptionalUpdate>(backend, batch_, plans_, formats);
    if constexpr (R::kNarrowestMoments != kF32)
      update_format<BFloat16Moments, kUpdate>(backend, batch_, plans_, formats);
    if constexpr (R::kNarrowestMoments == DType::kBits8) {
      update_format<BFloat16Moments, kUnused>(backend, batch_, plans_, formats);
      update_format<Int8Moments, kUpdate>(backend, batch_, plans_, formats);
      update_format<Int8Moments, kUnused>(backend, batch_, plans_, formats);
    }
  }

 private:
  const Batch<R>& batch_;
  PlanSlot<R>* plans_;
};

}  // namespace apex::optim
