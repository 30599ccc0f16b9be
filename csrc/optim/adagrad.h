#pragma once

#include "optim/rule.h"

namespace apex::optim {

struct Adagrad : Rule<1> {
  struct Options {
    double eps;
    double weight_decay;
    bool decoupled;
  };

  template <class T>
  class Formula {
   public:
    APEX_HD Formula(const Options& options, const Step& step)
        : lr_(step.lr), eps_(options.eps), decay_(options.weight_decay, options.decoupled) {}

    APEX_HD void operator()(T grad, T& weight, T& sum) const {
      grad += decay_.l2(weight);
      sum += grad * grad;
      weight -= lr_ * (grad / (std::sqrt(sum) + eps_) + decay_.decoupled(weight));
    }

   private:
    T lr_;
    T eps_;
    Decay<T> decay_;
  };
};

}  // namespace apex::optim
