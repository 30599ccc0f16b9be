// Smooth L1 loss: quadratic in the error up to beta, and linear beyond.
#pragma once

#include "core/scalar.h"
#include "multi_tensor/apply.h"

namespace apex::loss {

using multi_tensor::kBF16, multi_tensor::kF16, multi_tensor::kF32;
using multi_tensor::signature, multi_tensor::Signatures;
using enum multi_tensor::Access;

class SmoothL1 {
 public:
  SmoothL1() = default;
  explicit SmoothL1(double beta) : fp32_(beta), fp64_(beta) {}

  template <class T>
  struct Curve {
    Curve() = default;
    explicit Curve(double beta)
        : beta(beta), inverse(std::min<double>(1 / beta, std::numeric_limits<T>::max())) {}

    [[nodiscard]] APEX_HD T loss(T error) const {
      const T size = std::abs(error);
      return size < beta ? size * inverse * size / 2 : size - beta / 2;
    }

    [[nodiscard]] APEX_HD T slope(T error) const {
      return error > beta ? 1 : (error < -beta ? -1 : error * inverse);
    }

    T beta;
    T inverse;
  };

  template <class T>
  [[nodiscard]] APEX_HD Curve<T> curve() const {
    if constexpr (std::same_as<T, float>) {
      return fp32_;
    } else {
      return fp64_;
    }
  }

 private:
  Curve<float> fp32_;
  Curve<double> fp64_;
};

struct SmoothL1Total : multi_tensor::PairTotal {
  SmoothL1 function;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD multi_tensor::Terms<T, 1> operator()(Tile& tile) const {
    return {tile.fold(Sum{}, [curve = function.curve<T>()](T input, T target) {
      return curve.loss(input - target);
    })};
  }
};

// Input, target and loss.
struct SmoothL1Each : multi_tensor::Elementwise<kRead, kRead, kWrite> {
  static constexpr int kElements = 8;
  static constexpr int kMaxRows = 1;
  using FastTypes = Signatures<signature(kF32), signature(kF16), signature(kBF16),
                               signature(kF16, kF16, kF16), signature(kBF16, kBF16, kBF16)>;

  SmoothL1 function;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    tile.each([curve = function.curve<T>()](T input, T target, T& loss) {
      loss = curve.loss(input - target);
    });
  }
};

// Input, target, the gradient of each loss if they were not reduced, and the two results.
struct SmoothL1Gradient
    : multi_tensor::Elementwise<kRead, kRead, kOptionalRead, kOptionalWrite, kOptionalWrite> {
  static constexpr int kElements = 8;
  static constexpr int kMaxRows = 1;
  using FastTypes =
      Signatures<signature(kF32), signature(kF16, kF16, kF16, kF16, kF16),
                 signature(kBF16, kBF16, kBF16, kBF16, kBF16), signature(kF16, kF32, kF32, kF16),
                 signature(kBF16, kF32, kF32, kBF16)>;

  SmoothL1 function;
  Scalar upstream;  // zero where each loss has its own
  double factor;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    tile.each([curve = function.curve<T>(), shared = upstream.get<T>() * static_cast<T>(factor)](
                  T input, T target, T own, T& dinput, T& dtarget) {
      dinput = (own + shared) * curve.slope(input - target);
      dtarget = -dinput;
    });
  }
};

}  // namespace apex::loss
