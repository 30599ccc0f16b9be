#pragma once

#include "core/scalar.h"

namespace apex::optim {

// Dynamic loss scaling that backs off only after `hysteresis` overflows in a row.
struct UpdateLossScale {
  float* scale;
  int32_t* clean_steps;
  int32_t* overflows_left;
  Scalar found_inf;
  double growth_factor;
  double backoff_factor;
  int32_t growth_interval;
  int32_t hysteresis;

  APEX_HD void operator()(int /*item*/) const {
    if (found_inf.get() != 0) {
      *clean_steps = 0;
      if (--*overflows_left <= 0) *scale = static_cast<float>(*scale * backoff_factor);
      return;
    }
    *overflows_left = hysteresis;
    if (++*clean_steps != growth_interval) return;
    *clean_steps = 0;
    const auto grown = static_cast<float>(*scale * growth_factor);
    if (is_finite(grown)) *scale = grown;
  }
};

}  // namespace apex::optim
