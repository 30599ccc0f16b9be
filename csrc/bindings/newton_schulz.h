// The iteration X <- (a + b R + c R^2) X with R = X X^T, on a batch of matrices.
#pragma once

#include <compare>

#include "bindings/executor.h"

namespace apex::bindings {

struct NewtonSchulz {
  double a;
  double b;
  double c;
  int64_t steps;

  auto operator<=>(const NewtonSchulz&) const = default;

  // The elements of `squares` that run() needs for each matrix.
  static int64_t squares_size(int64_t rows, int64_t columns);

  // cuBLAS allocates at its first product on a stream. Overwrites the start of `scratch`.
  static void reserve_workspace(const at::Tensor& scratch);

  // `x` and `spare` are [batch][rows][columns], and one of them is returned. `squares` is flat, and
  // aligned to 16 bytes.
  [[nodiscard]] at::Tensor run(Executor& executor, at::Tensor x, at::Tensor spare,
                               const at::Tensor& squares) const;
};

}  // namespace apex::bindings
