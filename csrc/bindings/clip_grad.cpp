#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "bindings/module.h"
#include "bindings/python.h"
#include "bindings/work.h"
#include "multi_tensor/ops.h"

namespace apex::bindings {
namespace {

struct GradList : Work {
  using Work::Work;
  std::vector<multi_tensor::Row<1>> rows;
  std::vector<const at::Tensor*> tensors;
};

// The 2-norm and the maximum have kernels of their own; ATen does the rare others.
at::Tensor norm_of(GradList& grads, double p) {
  const at::ScalarType type = multi_tensor::has_fp64<1>(grads.rows) ? at::kDouble : at::kFloat;
  if (p != 2 && p != INFINITY) {
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> tensors;
    for (const at::Tensor* tensor : grads.tensors) tensors.push_back(*tensor);
    return at::linalg_vector_norm(at::stack(at::_foreach_norm(tensors, p, type)), p);
  }
  at::Tensor norm = grads.empty({}, type);
  const multi_tensor::NormOutputs outputs{.total = norm.mutable_data_ptr(),
                                          .total_dtype = to_dtype(type)};
  grads.run([&](const auto& backend) {
    p == 2 ? measure<multi_tensor::L2Norm>(backend, grads.rows, 1.0, outputs)
           : measure<multi_tensor::MaxNorm>(backend, grads.rows, 1.0, outputs);
  });
  return norm;
}

at::Tensor clip_grad_norm(py::handle parameters, py::handle max_norm, double p,
                          bool error_if_nonfinite) {
  const Items params(parameters, "parameters must be a tensor or an iterable of tensors");
  PerDevice<GradList> lists;
  for (int64_t i = 0; i < params.size(); ++i) {
    const at::Tensor* param = as_tensor(params[i]);
    TORCH_CHECK_TYPE(param != nullptr, "parameters[", i, "] is not a tensor");
    const at::Tensor& grad = param->unsafeGetTensorImpl()->grad();
    if (!grad.defined() || grad.numel() == 0) continue;
    GradList& grads = lists.on(grad.device());
    try {
      grads.rows.push_back(grads.row(std::array{&grad}, 1));
    } catch (const OperandError& error) {
      TORCH_CHECK(false, "the gradient of parameters[", i, "] ", error.problem);
    }
    grads.tensors.push_back(&grad);
    grads.will_write(grad);
  }
  if (lists.empty()) return at::zeros({});

  c10::SmallVector<at::Tensor, 2> norms;
  for (GradList& grads : lists) norms.push_back(norm_of(grads, p));
  at::Tensor total = combine_norms(norms, p);
  TORCH_CHECK(!error_if_nonfinite || std::isfinite(total.item<double>()), "the gradients' ", p,
              "-norm is non-finite, so they cannot be clipped");

  for (GradList& grads : lists) {
    const multi_tensor::Clip op{
        {}, grads.scalar(total, "the norm"), as_scalar(grads, max_norm, "max_norm")};
    drop_repeats(grads.rows);
    grads.write([&](const auto& backend) { apply(backend, op, grads.rows); });
  }
  return total;
}

}  // namespace

void bind_clip_grad(py::module_& module) { define(module, "clip_grad_norm_", clip_grad_norm); }

}  // namespace apex::bindings
