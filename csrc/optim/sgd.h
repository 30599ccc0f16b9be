#pragma once

#include "optim/rule.h"

namespace apex::optim {

struct Sgd : Rule<1> {
  struct Options {
    double momentum;
    double dampening;
    double weight_decay;
    bool nesterov;
    bool decay_after_momentum;
  };

  static constexpr DType kNarrowestMoments = DType::kBFloat16;

  static MomentKeys moment_keys(const Options& options) {
    return {0, options.momentum != 0 ? 1 : 0};
  }

  template <class T>
  class Formula {
   public:
    APEX_HD Formula(const Options& options, const Step& step)
        : lr_(step.lr),
          decay_(options.weight_decay, options.decay_after_momentum),
          keep_(step.count == 1 ? 0 : options.momentum),
          take_(step.count == 1 || options.momentum == 0 ? 1 : 1 - options.dampening),
          grad_share_(options.nesterov ? 1 : 0),
          buffer_share_(options.nesterov ? options.momentum : 1) {}

    APEX_HD void operator()(T grad, T& weight, T& buffer) const {
      grad += decay_.l2(weight);
      // The first step overwrites the buffer, which amp_C's callers may leave uninitialised.
      // Without momentum it is absent, and ignored likewise.
      buffer = zero_unless(keep_ != 0, keep_ * buffer) + take_ * grad;
      weight -= lr_ * (grad_share_ * grad + buffer_share_ * buffer + decay_.decoupled(weight));
    }

   private:
    T lr_;
    Decay<T> decay_;
    T keep_;
    T take_;
    T grad_share_;
    T buffer_share_;
  };
};

}  // namespace apex::optim
