// How values combine.
#pragma once

#include "core/portable.h"

namespace apex {

struct Sum {
  template <class T>
  APEX_HD T operator()(T a, T b) const {
    return a + b;
  }
};

struct Min {
  APEX_HD int operator()(int a, int b) const { return a < b ? a : b; }
};

// NaN wins.
struct Max {
  template <class T>
  APEX_HD T operator()(T a, T b) const {
    return max_or_nan(a, b);
  }
};

}  // namespace apex
