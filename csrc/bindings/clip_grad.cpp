#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include "bindings/lookahead.h"
#include "bindings/module.h"
#include "bindings/shards.h"
#include "multi_tensor/ops.h"

namespace apex::bindings {
namespace {

struct GradList : Work {
  using Work::Work;
  std::vector<multi_tensor::Row<1>> rows;
  std::vector<const at::Tensor*> tensors;
  std::vector<Spread> spreads;

  [[nodiscard]] bool has_fp64() const { return multi_tensor::has_fp64<1>(rows); }
};

// The norm of all, or [rows][1] of `each`. ATen does the rare norms that have no kernel of ours.
at::Tensor norm_of(GradList& grads, double p, at::ScalarType type, bool each) {
  if (p != 2 && p != INFINITY) {
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> tensors;
    for (const at::Tensor* tensor : grads.tensors) tensors.push_back(*tensor);
    const at::Tensor norms = at::stack(at::_foreach_norm(tensors, p, type));
    return each ? norms.unsqueeze(1).to(at::kDouble) : at::linalg_vector_norm(norms, p);
  }
  at::Tensor norms =
      each ? grads.empty({std::ssize(grads.rows), 1}, at::kDouble) : grads.empty({}, type);
  multi_tensor::NormOutputs outputs{.total_dtype = to_dtype(type)};
  (each ? outputs.per_row : outputs.total) = norms.mutable_data_ptr();
  grads.run([&](const auto& backend) {
    p == 2 ? measure<multi_tensor::L2Norm>(backend, grads.rows, 1.0, outputs)
           : measure<multi_tensor::MaxNorm>(backend, grads.rows, 1.0, outputs);
  });
  return norms;
}

at::Tensor clip_grad_norm(py::handle parameters, py::handle max_norm, double p,
                          bool error_if_nonfinite, py::handle group) {
  const Items params(parameters, "parameters must be a tensor or an iterable of tensors");
  Shards shards([&] { return py::reinterpret_borrow<py::object>(params.sequence()); });
  PerDevice<GradList> lists;
  for (int64_t i = 0; i < params.size(); ++i) {
    look_ahead_of_param(params, i);
    const at::Tensor* param = as_tensor(params[i]);
    TORCH_CHECK_TYPE(param != nullptr, "parameters[", i, "] is not a tensor");
    const at::Tensor& whole_grad = grad_of(*param);
    if (!whole_grad.defined()) continue;
    const auto [spread, weight, grad] = shards.add(params[i], whole_grad);
    if (grad.numel() == 0) continue;
    GradList& grads = lists.of(grad);
    try {
      grads.append(grads.rows, std::array{&grad}, 1);
    } catch (const OperandError& error) {
      TORCH_CHECK(false, "the gradient of parameters[", i, "] ", error.problem);
    }
    grads.tensors.push_back(&grad);
    grads.spreads.push_back(spread);
    grads.will_write(grad);
  }

  const c10::Device home = params.size() > 0 ? as_tensor(params[0])->device() : at::kCPU;
  at::Tensor total = shards.exchange(group, p).total(
      lists, home, [p](GradList& grads, at::ScalarType type, bool each) {
        return norm_of(grads, p, type, each);
      });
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
