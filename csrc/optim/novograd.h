#pragma once

#include <stdexcept>

#include "optim/rule.h"

namespace apex::optim {

// The second moment is one running gradient norm per tensor: its statistic.
struct NovoGrad : Rule<1> {
  static constexpr bool kHasStatistic = true;

  struct Options {
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    TensorNorm norm;
    bool bias_correction;
    bool grad_averaging;
    bool decay_inside_moment;
    bool start_from_first_norm;
  };

  // NVIDIA's numbering.
  static TensorNorm norm_named(double norm_type) {
    if (norm_type == 2) return TensorNorm::kL2;
    if (norm_type == 0) return TensorNorm::kMax;
    throw std::runtime_error("NovoGrad's norm_type must be 2 (L2 norm) or 0 (largest magnitude)");
  }

  APEX_HD static TensorNorm tensor_norm(const Options& options) { return options.norm; }

  template <class T>
  class Formula {
   public:
    APEX_HD Formula(const Options& options, const Step& step)
        : lr_(step.lr),
          decay_(options.weight_decay, !options.decay_inside_moment),
          average_(options.beta1, options.grad_averaging) {
      const double unbias = bias_correction(options.bias_correction, options.beta2, step.count);
      const double divisor = advance_norm(options, step) / std::sqrt(unbias) + options.eps;
      grad_factor_ = options.decay_inside_moment ? 1 / divisor : 1;
      moment_factor_ = (options.decay_inside_moment ? 1 : 1 / divisor) /
                       bias_correction(options.bias_correction, options.beta1, step.count);
    }

    APEX_HD void operator()(T grad, T& weight, T& moment) const {
      moment = average_(moment, grad_factor_ * grad + decay_.l2(weight));
      weight -= lr_ * (moment_factor_ * moment + decay_.decoupled(weight));
    }

   private:
    APEX_HD static double advance_norm(const Options& options, const Step& step) {
      const auto [data, dtype] = step.statistic;
      const double now = step.grad_norm;
      const bool starts = options.start_from_first_norm && step.count == 1;
      const double before = starts ? now : load_element<double>(data, dtype, 0);
      const Average<double> average(options.beta2);
      const double norm = options.norm == TensorNorm::kL2
                              ? std::sqrt(average(before * before, now * now))
                              : average(before, now);
      store_element(data, dtype, 0, norm);
      return norm;
    }

    T lr_;
    Decay<T> decay_;
    Average<T> average_;
    T grad_factor_;
    T moment_factor_;
  };
};

}  // namespace apex::optim
