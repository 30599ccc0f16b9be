// How values combine. Zero is the identity of every reduction here.
#pragma once

#include "core/portable.h"

namespace apex {

struct Sum {
  template <class T>
  APEX_HD T operator()(T a, T b) const {
    return a + b;
  }
};

// For magnitudes only.
struct Max {
  template <class T>
  APEX_HD T operator()(T a, T b) const {
    return max_or_nan(a, b);
  }
};

}  // namespace apex
