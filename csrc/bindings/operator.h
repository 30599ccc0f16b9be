// What our dispatcher operators share. Each one's kernel is a template on kRun: the Meta kernel is
// the same function without the launch, so shapes and dtypes cannot differ under torch.compile.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "bindings/literal.h"
#include "bindings/tensor_fields.h"

namespace apex::bindings {

template <Literal kName, class Signature>
struct Operator;

template <Literal kName, class Result, class... Arguments>
struct Operator<kName, Result(Arguments...)> {
  static Result call(Arguments... arguments) {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(kName.text, "")
                                   .template typed<Result(Arguments...)>();
    return handle.call(arguments...);
  }

  static Result call_below_autograd(Arguments... arguments) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return call(arguments...);
  }
};

inline void check_operand(const at::Tensor& tensor, const char* name, const at::Tensor& input) {
  TORCH_CHECK(tensor.layout() == at::kStrided && to_dtype(tensor.scalar_type()) != DType::kAbsent,
              name, " must be a dense float16, bfloat16, float32 or float64 tensor, not ",
              tensor.toString());
  TORCH_CHECK(tensor.device() == input.device(), name, " is on ", tensor.device(),
              ", but the input is on ", input.device());
}

inline void check_operand(const at::Tensor& tensor, const char* name, const at::Tensor& input,
                          c10::SymIntArrayRef sizes) {
  check_operand(tensor, name, input);
  TORCH_CHECK(tensor.sym_sizes() == sizes, name, " must have shape ", sizes, ", but has ",
              tensor.sym_sizes());
}

template <bool kRun>
at::Tensor allocate(c10::SymIntArrayRef sizes, const at::Tensor& beside, at::ScalarType type) {
  if constexpr (kRun) return empty_on(beside.device(), c10::asIntArrayRefUnchecked(sizes), type);
  return at::empty_symint(sizes, beside.options().dtype(type));
}

// Dense, with its axes in the same order in memory as the model's.
template <bool kRun>
at::Tensor allocate_like(const at::Tensor& model, at::ScalarType type) {
  if (kRun && model.is_contiguous()) return allocate<kRun>(model.sym_sizes(), model, type);
  return at::empty_like(model, model.options().dtype(type));
}

inline const void* readable(const at::Tensor& tensor) {
  TORCH_CHECK(TensorFields(tensor).has_memory(), "an operand has a storage of 0 bytes");
  return tensor.const_data_ptr();
}

// Backward kernels give way to plain operators where the result must be differentiable or batched.
inline bool needs_plain_backward(const at::Tensor& upstream) {
  constexpr c10::DispatchKeySet kBatched{c10::DispatchKey::Batched,
                                         c10::DispatchKey::FuncTorchBatched};
  return at::GradMode::is_enabled() || (upstream.defined() && upstream.key_set().has_any(kBatched));
}

}  // namespace apex::bindings
