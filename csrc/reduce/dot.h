#pragma once

#include "multi_tensor/apply.h"

namespace apex::reduce {

struct Dot : multi_tensor::PairTotal {
  template <class Tile, class T = typename Tile::Value>
  APEX_HD multi_tensor::Terms<T, 1> operator()(Tile& tile) const {
    return {tile.fold(Sum{}, [](T x, T y) { return x * y; })};
  }
};

}  // namespace apex::reduce
