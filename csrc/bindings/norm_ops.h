// The norm operators. Their schemas are in norm_ops.cpp.
#pragma once

#include "bindings/operator.h"

namespace apex::bindings {

// Returns y, rstd, mean if `centered`, and x + residual if there is a residual.
using NormOp =
    Operator<"apex::norm",
             std::vector<at::Tensor>(const at::Tensor& x, const std::optional<at::Tensor>& residual,
                                     const std::optional<at::Tensor>& weight,
                                     const std::optional<at::Tensor>& bias, at::IntArrayRef shape,
                                     double eps, bool centered, bool zero_centered,
                                     bool memory_efficient, at::ScalarType output_type)>;

// `saved` is what was normalised, or y if `from_output`. Returns the input's gradient in each of
// the two types that is given, then those of the weight and the bias that are asked for.
using NormBackwardOp = Operator<
    "apex::norm_backward",
    std::vector<at::Tensor>(
        const at::Tensor& dy, const std::optional<at::Tensor>& dsum, const at::Tensor& saved,
        const at::Tensor& rstd, const std::optional<at::Tensor>& mean,
        const std::optional<at::Tensor>& weight, const std::optional<at::Tensor>& bias,
        at::IntArrayRef shape, double eps, bool centered, bool zero_centered, bool from_output,
        std::optional<at::ScalarType> dx_type, std::optional<at::ScalarType> second_dx_type,
        bool needs_dweight, bool needs_dbias)>;

}  // namespace apex::bindings
