// What an optimizer rule is.
//
// A rule derives from Rule<number of moments> and defines:
//   Options                     a param group's hyperparameters
//   Formula<T>                  built once per tensor and step from (Options, Step); called per
//                               element as (grad, weight&, moments&...)
#pragma once

#include "type_shim.h"

namespace apex::optim {

// One number of state per tensor, for rules with kHasStatistic.
struct Statistic {
  void* data = nullptr;
  DType dtype = DType::kAbsent;
};

// What a rule is told about one tensor's update.
struct Step {
  double lr;
  int64_t count;     // 1 at the tensor's first update
  double grad_norm;  // of this tensor's unscaled, clipped gradient, if Rule::tensor_norm asks
  Statistic statistic;
};

enum class TensorNorm : uint8_t { kNone, kL2, kMax };

// Which of an optimizer's state keys a group uses.
struct MomentKeys {
  int first;
  int count;
};

template <int kMomentCount>
struct Rule {
  static constexpr int kMoments = kMomentCount;
  static constexpr int kFewestMoments = kMomentCount;  // that Formula can be called with
  static constexpr bool kHasStatistic = false;

  static constexpr bool kNeedsShapes = false;
  static constexpr DType kNarrowestMoments = DType::kFloat32;

  // A group may leave the last moment out. It then costs no memory traffic.
  static MomentKeys moment_keys(const auto& /*options*/) { return {0, kMoments}; }

  APEX_HD static TensorNorm tensor_norm(const auto& /*options*/) { return TensorNorm::kNone; }
};

// Given a plain choice, a CPU compiler would work out all that follows for both sides, and blend.
template <class T>
APEX_HD T zero_unless(bool condition, T value) {
#ifdef __CUDA_ARCH__
  return condition ? value : 0;
#else
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return bit_cast<T>(bit_cast<Bits>(value) & -Bits{condition});
#endif
}

// Weight decay goes either into the gradient (L2) or straight into the update (decoupled).
template <class T>
class Decay {
 public:
  APEX_HD Decay(double rate, bool is_decoupled)
      : l2_(is_decoupled ? 0 : rate), decoupled_(is_decoupled ? rate : 0) {}

  [[nodiscard]] APEX_HD T l2(T weight) const { return l2_ * finite(weight); }
  [[nodiscard]] APEX_HD T decoupled(T weight) const { return decoupled_ * finite(weight); }

 private:
  // An infinite weight, such as a masked logit, must stay so and not turn into NaN.
  APEX_HD static T finite(T weight) { return zero_unless(is_finite(weight), weight); }

  T l2_;
  T decoupled_;
};

// An exponential moving average. 1 - beta is formed in double: in float it is 0.14% off at 0.99999.
template <class T>
struct Average {
  APEX_HD explicit Average(double beta, bool averaging = true)
      : keep(beta), take(averaging ? 1 - beta : 1) {}

  APEX_HD T operator()(T average, T value) const { return keep * average + take * value; }

  T keep;
  T take;
};

// 1 - beta^count, by squaring: pow() is long enough for its instruction fetches to show in a step.
APEX_HD double bias_correction(bool enabled, double beta, int64_t count) {
  if (!enabled) return 1;
  double power = 1;
  for (; count > 0; count /= 2, beta *= beta) power *= count % 2 != 0 ? beta : 1;
  return 1 - power;
}

}  // namespace apex::optim
