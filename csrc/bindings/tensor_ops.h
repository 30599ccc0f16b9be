// The operators behind apex.ops. Their schemas are in reduce_ops.cpp and loss_ops.cpp.
#pragma once

#include "bindings/operator.h"

namespace apex::bindings {

using ArgMaxOp =
    Operator<"apex::argmax",
             at::Tensor(const at::Tensor& x, std::optional<int64_t> dim, bool keepdim, bool least)>;

using DotOp = Operator<"apex::dot",
                       at::Tensor(const at::Tensor& x, const at::Tensor& y, at::ScalarType type)>;

// Returns the gradients that are asked for.
using DotBackwardOp =
    Operator<"apex::dot_backward",
             std::vector<at::Tensor>(const at::Tensor& upstream, const at::Tensor& x,
                                     const at::Tensor& y, bool needs_dx, bool needs_dy)>;

// A reduction is one of at::Reduction.
using SmoothL1Op =
    Operator<"apex::smooth_l1", at::Tensor(const at::Tensor& input, const at::Tensor& target,
                                           int64_t reduction, double beta, at::ScalarType type)>;

// Returns the gradients that are asked for.
using SmoothL1BackwardOp =
    Operator<"apex::smooth_l1_backward",
             std::vector<at::Tensor>(const at::Tensor& upstream, const at::Tensor& input,
                                     const at::Tensor& target, int64_t reduction, double beta,
                                     bool needs_dinput, bool needs_dtarget)>;

// Returns the loss, and loss::CrossEntropy::saved for the backward pass.
using CrossEntropyOp =
    Operator<"apex::cross_entropy", std::tuple<at::Tensor, at::Tensor>(
                                        const at::Tensor& input, const at::Tensor& target,
                                        int64_t ignore_index, int64_t reduction, double smoothing)>;

using CrossEntropyBackwardOp =
    Operator<"apex::cross_entropy_backward",
             at::Tensor(const at::Tensor& upstream, const at::Tensor& input,
                        const at::Tensor& target, const at::Tensor& log_sum_exp,
                        int64_t ignore_index, int64_t reduction, double smoothing)>;

}  // namespace apex::bindings
