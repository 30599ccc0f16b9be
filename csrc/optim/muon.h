// Muon replaces a matrix's momentum by a nearly orthogonal matrix. These are the passes on either
// side of that iteration; bindings/muon.cpp runs its matrix products.
#pragma once

#include "optim/step.h"

namespace apex::optim {

struct Muon : Rule<1> {
  struct Options {
    double momentum;
    double weight_decay;
    bool nesterov;
    double shape_factor = 1;  // of the update
  };

  template <class T>
  struct Formula {
    APEX_HD Formula(const Options& options, const Step& step)
        : lr(step.lr),
          shape_factor(options.shape_factor),
          decay(options.weight_decay, true),
          average(options.momentum),
          look_ahead(options.nesterov ? options.momentum : 1) {}

    T lr;
    T shape_factor;
    Decay<T> decay;
    Average<T> average;
    Average<T> look_ahead;
  };
};

// Gradient, momentum, and the direction to orthogonalise, whose norm it measures.
struct MuonMomentum : RuleOp<Muon, kRead, kUpdate, kWrite> {
  using Norm = multi_tensor::L2Norm;
  static constexpr int kTerms = 1;
  static constexpr int kElements = 16;
  using FastTypes = Signatures<signature(kF32, kF32, kBF16), signature(kBF16, kF32, kBF16),
                               signature(kF16, kF32, kBF16)>;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD multi_tensor::Terms<T, 1> operator()(Tile& tile) const {
    return {tile.fold(Sum{}, [plan = plan_of<T>(tile.row)](T grad, T& momentum, T& direction) {
      grad *= plan.grad_factor;
      momentum = plan.formula.average(momentum, grad);
      direction = plan.formula.look_ahead(momentum, grad);
      return Norm::term(direction);
    })};
  }
};

// With its norm at most 1, a direction fits fp16, which has three more bits than bf16 for the
// iteration.
struct MuonNormalize : multi_tensor::Elementwise<kRead, kWrite> {
  static constexpr int kElements = 16;
  static constexpr bool kTakesFp64 = false;
  static constexpr bool kBackwards = true;
  using FastTypes = Signatures<signature(kBF16, kF16)>;

  const double* norms;
  float eps;

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const float by = 1 / max_or_nan(static_cast<float>(norms[tile.row]), eps);
    tile.each([by](float in, float& out) { out = in * by; });
  }
};

// The orthogonalised direction, weight and companion.
struct MuonWeights : RuleOp<Muon, kRead, kUpdate, kOptionalUpdate> {
  static constexpr int kElements = 8;
  using FastTypes = Signatures<signature(kF16, kF32), signature(kF16, kBF16, DType::kBits16),
                               signature(kF16, kF16, kF32)>;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    join_weights(tile);
    tile.each([formula = plan_of<T>(tile.row).formula](T direction, T& weight, T&) {
      weight -= formula.lr * (formula.shape_factor * direction + formula.decay.decoupled(weight));
    });
    split_weights(tile);
  }
};

}  // namespace apex::optim
