// argmax, argmin and dot.
#include <ATen/TensorUtils.h>
#include <ATen/ops/argmax.h>
#include <ATen/ops/argmin.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "bindings/apply_one.h"
#include "bindings/tensor_ops.h"
#include "multi_tensor/ops.h"
#include "reduce/argmax.h"
#include "reduce/dot.h"
#include "reduce/rows_cpu.h"

namespace apex::bindings {
namespace {

using at::ScalarType;
using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The tensor with its axis `dim` moved to `position`, if the kernels can read that without a copy.
std::optional<reduce::ArgMaxProblem> as_problem(const Tensor& x, int64_t dim, int64_t position) {
  at::DimVector sizes(x.sizes());
  at::DimVector strides(x.strides());
  for (at::DimVector* values : {&sizes, &strides}) {
    const int64_t moved = (*values)[dim];
    values->erase(values->begin() + dim);
    values->insert(values->begin() + position, moved);
  }
  const int64_t outer = c10::multiply_integers(sizes.begin(), sizes.begin() + position);
  const int64_t length = sizes[position];
  const int64_t inner = x.numel() / (outer * length);
  const auto steps = at::detail::computeStride(sizes, strides, at::DimVector{outer, length, inner});
  if (!steps || (inner > 1 ? (*steps)[2] != 1 : length > 1 && (*steps)[1] != 1))
    return std::nullopt;
  return reduce::ArgMaxProblem{readable(x), to_dtype(x.scalar_type()),   outer,      length,
                               inner,       outer > 1 ? (*steps)[0] : 0, (*steps)[1]};
}

// Moving the axis changes neither the result nor its order. Last suits channels-last; first, a
// transposed matrix.
reduce::ArgMaxProblem argmax_problem(Executor& executor, const Tensor& x, int64_t dim) {
  for (const int64_t position : {dim, x.dim() - 1, int64_t{0}}) {
    if (const auto problem = as_problem(x, dim, position)) return *problem;
  }
  return *as_problem(executor.keep(x.contiguous()), dim, dim);
}

template <bool kRun>
Tensor argmax(const Tensor& x, std::optional<int64_t> dim, bool keepdim, bool least) {
  check_operand(x, "the input", x);
  const int64_t axis = dim ? c10::maybe_wrap_dim(*dim, x.dim()) : 0;
  const bool whole = !dim || x.dim() == 0;
  TORCH_CHECK_INDEX((whole ? x.sym_numel() : x.sym_size(axis)) != 0, least ? "argmin" : "argmax",
                    " over no elements: the input has shape ", x.sym_sizes());
  c10::SymDimVector sizes;
  for (int64_t d = 0; d < x.dim(); ++d) {
    const bool reduced = whole || d == axis;
    if (keepdim || !reduced) sizes.push_back(reduced ? 1 : x.sym_size(d));
  }
  Tensor indices = allocate<kRun>(sizes, x, at::kLong);
  if constexpr (kRun) {
    if (indices.numel() == 0) return indices;
    if (x.is_cpu() && !whole && x.stride(axis) == 1 && x.size(axis) < reduce::kShortestVectorRun) {
      return (least ? at::argmin_out : at::argmax_out)(indices, x, dim, keepdim);
    }
    Executor executor(x.device());
    auto problem = argmax_problem(executor, whole ? executor.keep(x.reshape(-1)) : x, axis);
    problem.least = least;
    problem.indices = indices.mutable_data_ptr<int64_t>();
    executor.run([&](const auto& backend) { reduce::run(backend, problem); });
  }
  return indices;
}

template <bool kRun>
Tensor dot(const Tensor& x, const Tensor& y, ScalarType type) {
  TORCH_CHECK(x.dim() == 1, "dot takes vectors, but x has shape ", x.sym_sizes());
  check_operand(x, "x", x);
  check_operand(y, "y", x, x.sym_sizes());
  TORCH_CHECK(to_dtype(type) != DType::kAbsent, "dot cannot return ", type);
  Tensor result = allocate<kRun>({}, x, type);
  if constexpr (kRun) {
    Work work(x.device());
    apply_one(work, reduce::Dot{}, {&x, &y}, total_in(result));
  }
  return result;
}

template <bool kRun>
std::vector<Tensor> dot_backward(const Tensor& upstream, const Tensor& x, const Tensor& y,
                                 bool needs_dx, bool needs_dy) {
  std::vector<Tensor> results;
  if (needs_dx) results.push_back(allocate<kRun>(x.sym_sizes(), x, x.scalar_type()));
  if (needs_dy) results.push_back(allocate<kRun>(x.sym_sizes(), x, y.scalar_type()));
  if constexpr (kRun) {
    Work work(x.device());
    // It keeps its precision, where ATen would round it to the vectors' dtype.
    const multi_tensor::Scale op{{}, work.scalar(upstream, "the gradient")};
    if (needs_dx) apply_one(work, op, {&y, &results.front()});
    if (needs_dy) apply_one(work, op, {&x, &results.back()});
  }
  return results;
}

struct Dot : torch::autograd::Function<Dot> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& y,
                        ScalarType type) {
    context->save_for_backward({x, y});
    return DotOp::call_below_autograd(x, y, type);
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& upstream = incoming[0];
    const bool needs_dx = context->needs_input_grad(0);
    const bool needs_dy = context->needs_input_grad(1);
    if (needs_plain_backward(upstream)) {
      return {needs_dx ? saved[1].mul(upstream.unsqueeze(0)) : Tensor(),
              needs_dy ? saved[0].mul(upstream.unsqueeze(0)) : Tensor(),
              {}};
    }
    const auto results = DotBackwardOp::call(upstream, saved[0], saved[1], needs_dx, needs_dy);
    return {needs_dx ? results.front() : Tensor(), needs_dy ? results.back() : Tensor(), {}};
  }
};

Tensor dot_with_autograd(const Tensor& x, const Tensor& y, ScalarType type) {
  return is_tracked(x) || is_tracked(y) ? Dot::apply(x, y, type)
                                        : DotOp::call_below_autograd(x, y, type);
}

template <bool kRun>
void register_reduce_kernels(torch::Library& library) {
  library.impl("argmax", TORCH_FN(argmax<kRun>));
  library.impl("dot", TORCH_FN(dot<kRun>));
  library.impl("dot_backward", TORCH_FN(dot_backward<kRun>));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(apex, library) {
  for (const char* schema : {
           "argmax(Tensor x, int? dim, bool keepdim, bool least) -> Tensor",
           "dot(Tensor x, Tensor y, ScalarType type) -> Tensor",
           "dot_backward(Tensor upstream, Tensor x, Tensor y, bool needs_dx, bool needs_dy) -> "
           "Tensor[]",
       }) {
    library.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(apex, CPU, library) { register_reduce_kernels<true>(library); }
TORCH_LIBRARY_IMPL(apex, CUDA, library) { register_reduce_kernels<true>(library); }
TORCH_LIBRARY_IMPL(apex, Meta, library) { register_reduce_kernels<false>(library); }

TORCH_LIBRARY_IMPL(apex, Autograd, library) {
  library.impl("argmax", TORCH_FN(ArgMaxOp::call_below_autograd));
  library.impl("dot", TORCH_FN(dot_with_autograd));
}

}  // namespace apex::bindings
