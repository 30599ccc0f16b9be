// LAMB scales Adam's update of each tensor by |weight| / |update|, so it takes two passes. The
// second forms the update again from the moments, which needs no buffer and leaves grads alone.
#pragma once

#include "optim/adam.h"
#include "optim/step.h"

namespace apex::optim {

struct Lamb : Rule<2> {
  static constexpr DType kNarrowestMoments = DType::kBFloat16;

  struct Options {
    Adam::Options adam;
    bool always_trust_ratio;  // also where there is no weight decay
  };

  template <class T>
  struct Formula : Adam::Formula<T> {
    APEX_HD Formula(const Options& options, const Step& step)
        : Adam::Formula<T>(options.adam, step),
          uses_trust_ratio(options.always_trust_ratio || options.adam.weight_decay != 0) {}

    T uses_trust_ratio;  // a bool would leave padding, which initcheck sees a wide load read
  };
};

using LambTypes = PlainTypes<signature(kF32, kF32, kF16, kBF16, kBF16)>;

struct LambMoments : RuleOp<Lamb, kRead, kRead, kOptionalRead, kUpdate, kUpdate> {
  using Norm = multi_tensor::L2Norm;
  static constexpr int kTerms = 2;     // the weight's norm and the update's
  static constexpr int kElements = 8;  // halves the block reductions: 3% of a step on small tensors
  using FastTypes = LambTypes;

  bool compact;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD multi_tensor::Terms<T, 2> operator()(Tile& tile) const {
    const auto plan = plan_of<T>(tile.row);
    join_weights(tile);
    const T weights = tile.fold(Sum{}, [](T, T weight, T, T, T) { return Norm::term(weight); });
    const T updates = tile.fold(Sum{}, [plan](T grad, T weight, T, T& first, T& second) {
      plan.formula.advance(grad * plan.grad_factor, weight, first, second);
      return Norm::term(plan.formula.direction(weight, first, second));
    });
    if constexpr (std::same_as<T, float>) {
      if (tile.dtype(kFirstMoment) == kBF16 && compact)
        BFloat16Moments::encode<Lamb::kMoments>(tile, plan.dither);
    }
    return {weights, updates};
  }
};

struct LambWeights : RuleOp<Lamb, kUnused, kUpdate, kOptionalUpdate, kRead, kRead> {
  using FastTypes = LambTypes;

  const double* norms;  // from LambMoments

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    const auto formula = plan_of<T>(tile.row).formula;
    const T weight_norm = norms[2 * tile.row];
    const T update_norm = norms[2 * tile.row + 1];
    const bool scaled = formula.uses_trust_ratio != 0 && weight_norm != 0 && update_norm != 0;
    const T lr = formula.lr() * (scaled ? weight_norm / update_norm : 1);
    join_weights(tile);
    tile.each([formula, lr](T&, T& weight, T&, T first, T second) {
      weight -= lr * formula.direction(weight, first, second);
    });
    split_weights(tile);
  }
};

template <>
class Updater<Lamb> {
 public:
  template <class Backend>
  Updater(const Backend& backend, const Batch<Lamb>& batch)
      : batch_(batch),
        plans_(backend.scratch.template allocate<PlanSlot<Lamb>>(batch.rows.size())),
        norms_(backend.scratch.template allocate<double>(LambMoments::kTerms * batch.rows.size())),
        reduction_(backend, batch.rows, {.per_row = norms_}) {
    if (batch.prepare_join)
      join_ = batch.prepare_join(norms_, LambMoments::kTerms, TensorNorm::kL2);
  }

  template <class Backend>
  void run(const Backend& backend, const Gradients& gradients) {
    reduction_.outputs.overflow = gradients.overflow;
    prepare(backend, batch_, gradients, plans_);
    multi_tensor::apply(backend, LambMoments{{{}, plans_}, batch_.compact}, batch_.rows,
                        reduction_);
    if (join_) join_();
    multi_tensor::apply(backend, LambWeights{{{}, plans_}, norms_}, batch_.rows);
  }

 private:
  const Batch<Lamb>& batch_;
  PlanSlot<Lamb>* plans_;
  double* norms_;
  multi_tensor::Reduction<LambMoments> reduction_;
  std::function<void()> join_;
};

}  // namespace apex::optim
