#pragma once

#include "optim/rule.h"

namespace apex::optim {

// The moments are exp_avg, exp_avg_sq and, for AMSGrad, max_exp_avg_sq.
struct Adam : Rule<3> {
  struct Options {
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    bool decoupled;
    bool bias_correction;
    bool grad_averaging = true;
    bool eps_inside_sqrt = false;
    bool amsgrad = false;
    bool maximize = false;
  };

  static constexpr int kFewestMoments = 2;
  static constexpr DType kNarrowestMoments = DType::kBits8;

  static MomentKeys moment_keys(const Options& options) { return {0, options.amsgrad ? 3 : 2}; }

  template <class T>
  class Formula {
   public:
    APEX_HD Formula(const Options& options, const Step& step)
        : lr_(step.lr),
          sign_(options.maximize ? -1 : 1),
          decay_(options.weight_decay, options.decoupled),
          first_(options.beta1, options.grad_averaging),
          second_(options.beta2),
          unbias_first_(1 / bias_correction(options.bias_correction, options.beta1, step.count)),
          unbias_second_(1 / bias_correction(options.bias_correction, options.beta2, step.count)),
          inner_eps_(options.eps_inside_sqrt ? options.eps : 0),
          outer_eps_(options.eps_inside_sqrt ? 0 : options.eps) {}

    APEX_HD void operator()(T grad, T& weight, T& first, T& second) const {
      advance(grad, weight, first, second);
      weight -= lr_ * direction(weight, first, second);
    }

    APEX_HD void operator()(T grad, T& weight, T& first, T& second, T& max_second) const {
      advance(grad, weight, first, second);
      max_second = max_or_nan(second, max_second);
      weight -= lr_ * direction(weight, first, max_second);
    }

    APEX_HD void advance(T grad, T weight, T& first, T& second) const {
      grad = sign_ * grad + decay_.l2(weight);
      first = first_(first, grad);
      second = second_(second, grad * grad);
    }

    [[nodiscard]] APEX_HD T direction(T weight, T first, T second) const {
      const T denominator = std::sqrt(second * unbias_second_ + inner_eps_) + outer_eps_;
      return first * unbias_first_ / denominator + decay_.decoupled(weight);
    }

    [[nodiscard]] APEX_HD T lr() const { return lr_; }

   private:
    T lr_;
    T sign_;
    Decay<T> decay_;
    Average<T> first_;
    Average<T> second_;
    T unbias_first_;
    T unbias_second_;
    T inner_eps_;
    T outer_eps_;
  };
};

}  // namespace apex::optim
