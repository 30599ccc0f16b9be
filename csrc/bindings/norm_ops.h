// The dispatcher operators apex::norm and apex::norm_backward. Their schemas are in norm_ops.cpp.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

namespace apex::bindings {

// Returns y, rstd, mean if `centered`, and x + residual if there is a residual.
using NormSignature = std::vector<at::Tensor>(const at::Tensor& x,
                                              const std::optional<at::Tensor>& residual,
                                              const std::optional<at::Tensor>& weight,
                                              const std::optional<at::Tensor>& bias,
                                              at::IntArrayRef shape, double eps, bool centered,
                                              bool zero_centered, bool memory_efficient,
                                              at::ScalarType output_type);

// `saved` is what was normalised, or y if `from_output`. Returns the input's gradient in each of
// the two types that is given, then those of the weight and the bias that are asked for.
using NormBackwardSignature = std::vector<at::Tensor>(
    const at::Tensor& dy, const std::optional<at::Tensor>& dsum, const at::Tensor& saved,
    const at::Tensor& rstd, const std::optional<at::Tensor>& mean,
    const std::optional<at::Tensor>& weight, const std::optional<at::Tensor>& bias,
    at::IntArrayRef shape, double eps, bool centered, bool zero_centered, bool from_output,
    std::optional<at::ScalarType> dx_type, std::optional<at::ScalarType> second_dx_type,
    bool needs_dweight, bool needs_dbias);

inline const c10::TypedOperatorHandle<NormSignature>& norm_op() {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("apex::norm", "").typed<NormSignature>();
  return op;
}

inline const c10::TypedOperatorHandle<NormBackwardSignature>& norm_backward_op() {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("apex::norm_backward", "")
                             .typed<NormBackwardSignature>();
  return op;
}

}  // namespace apex::bindings
