// The GPU's passes for one storage type. csrc/instances/ compiles them, a type to a file.
#pragma once

#include "norm/layout.h"
#include "norm/norm.h"

namespace apex::norm {

// X can hold the values of all the matrices.
template <class X>
void run_forward(const Cuda& cuda, const Gpu& gpu, const Forward& problem);

// X is how the normalised input and its gradients are stored, and Y the output and its gradient.
template <class X, class Y>
void run_backward(const Cuda& cuda, const Gpu& gpu, const Backward& problem);

// For short rows. They return false, having done nothing, if the problem is not for them.
bool run_in_tiles(const Cuda& cuda, const Gpu& gpu, const Forward& problem, DType widest);
bool run_in_tiles(const Cuda& cuda, const Gpu& gpu, const Backward& problem);

}  // namespace apex::norm
