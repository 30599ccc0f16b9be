// NVIDIA's amp_C functions, as adapters over the same ops and rules that the optimizers use.
// Each takes a chunk size first, and ignores it: the traversals choose their own.
#include "bindings/module.h"
#include "bindings/tensor_lists.h"
#include "optim/adagrad.h"
#include "optim/lamb.h"
#include "optim/loss_scale.h"
#include "optim/novograd.h"
#include "optim/sgd.h"

namespace apex::bindings {
namespace {

using at::Tensor;
using py::handle;
using Norms = std::pair<Tensor, Tensor>;  // of all tensors, and of each
constexpr int kNoList = TensorLists::kNoList;

// Scales the first list into the second.
auto scaler(TensorLists& lists, const multi_tensor::Scale& op) {
  return [op, rows = lists.rows(std::array{0, 1}, 0b10)](const auto& backend) {
    apply(backend, op, rows);
  };
}

void scale(handle, const Tensor& flag, handle tensor_lists, handle factor) {
  TensorLists lists(tensor_lists, flag, 2);
  lists.write(scaler(lists, {{}, as_scalar(lists, factor, "scale"), lists.flag()}));
}

void axpby(handle, const Tensor& flag, handle tensor_lists, double a, double b, int checked) {
  TensorLists lists(tensor_lists, flag, 3);
  const multi_tensor::Axpby op{{},
                               a,
                               b,
                               checked == -1 || checked == 0 ? lists.flag() : nullptr,
                               checked == -1 || checked == 1 ? lists.flag() : nullptr};
  const auto rows = lists.rows(std::array{0, 1, 2}, 0b100);
  lists.write([&](const auto& backend) { apply(backend, op, rows); });
}

Norms measure_first_list(TensorLists& lists, const Scalar& factor, bool per_tensor) {
  const auto rows = lists.rows(std::array{0}, 0);
  const at::ScalarType type = multi_tensor::has_fp64<1>(rows) ? at::kDouble : at::kFloat;
  Norms norms{lists.empty({1}, type), lists.empty({per_tensor ? lists.length() : 0}, type)};
  lists.run([&](const auto& backend) {
    multi_tensor::measure<multi_tensor::L2Norm>(backend, rows, factor,
                                                {.per_row = norms.second.mutable_data_ptr(),
                                                 .per_row_dtype = to_dtype(type),
                                                 .total = norms.first.mutable_data_ptr(),
                                                 .total_dtype = to_dtype(type),
                                                 .overflow = lists.flag()});
  });
  return norms;
}

Norms l2norm(handle, const Tensor& flag, handle tensor_lists, bool per_tensor) {
  TensorLists lists(tensor_lists, flag, 1);
  return measure_first_list(lists, 1.0, per_tensor);
}

Norms unscale_l2norm(handle, const Tensor& flag, handle tensor_lists, handle inv_scale,
                     bool per_tensor) {
  TensorLists lists(tensor_lists, flag, 1);
  return measure_first_list(lists, as_scalar(lists, inv_scale, "inv_scale"), per_tensor);
}

Norms l2norm_scale(handle, const Tensor& flag, handle tensor_lists, handle factor,
                   bool per_tensor) {
  TensorLists lists(tensor_lists, flag, 2);
  const auto scale_lists = scaler(lists, {{}, as_scalar(lists, factor, "scale")});
  Norms norms = measure_first_list(lists, 1.0, per_tensor);
  lists.write(scale_lists);
  return norms;
}

// `sources` names the lists of the gradients, weights, rounded copies and moments.
template <class R>
optim::Batch<R> make_batch(TensorLists& lists,
                           const std::array<int, optim::kFirstMoment + R::kMoments>& sources,
                           handle lr, const Scalar& count, const typename R::Options& options,
                           bool writes_grads = false) {
  optim::Batch<R> batch;
  batch.groups.push_back({as_scalar(lists, lr, "lr"), count, options});
  batch.rows = lists.rows(sources, writes_grads ? ~0U : ~1U);
  batch.reserve(lists.length());
  for (int64_t i = 0; i < lists.length(); ++i) batch.add_counters(nullptr);
  return batch;
}

template <class R>
auto stepper(const optim::Batch<R>& batch, const optim::Gradients& how) {
  return [&batch, how](const auto& backend) {
    optim::Gradients gradients = how;
    optim::measure(backend, batch, gradients, nullptr, DType::kAbsent);
    optim::Updater<R>(backend, batch).run(backend, gradients);
  };
}

void adam(handle, const Tensor& flag, handle tensor_lists, handle lr, double beta1, double beta2,
          double eps, handle step, bool decoupled, bool bias_correction, double weight_decay) {
  TensorLists lists(tensor_lists, flag, 4);
  const auto batch = make_batch<optim::Adam>(
      lists, {0, 1, kNoList, 2, 3, kNoList}, lr, as_scalar(lists, step, "step"),
      {beta1, beta2, eps, weight_decay, decoupled, bias_correction});
  lists.write(stepper(batch, {}));
}

template <bool kMaster>
void adam_capturable(handle, const Tensor& flag, handle tensor_lists, handle lr, double beta1,
                     double beta2, double eps, handle step, bool decoupled, bool bias_correction,
                     double weight_decay, handle inv_scale) {
  TensorLists lists(tensor_lists, flag, kMaster ? 5 : 4);
  const auto batch = make_batch<optim::Adam>(
      lists, {0, kMaster ? 4 : 1, kMaster ? 1 : kNoList, 2, 3, kNoList}, lr,
      as_scalar(lists, step, "step"), {beta1, beta2, eps, weight_decay, decoupled, bias_correction},
      /*writes_grads=*/true);
  const optim::Gradients gradients{.unscale = as_scalar(lists, inv_scale, "inv_scale"),
                                   .skip = Scalar(lists.flag())};
  auto* const plans = lists.allocate<optim::PlanSlot<optim::Adam>>(lists.length());
  lists.write([&](const auto& backend) {
    optim::prepare(backend, batch, gradients, plans);
    apply(backend, optim::UnscalingUpdate<optim::Adam>{{{{}, plans}}}, batch.rows);
  });
}

void adagrad(handle, const Tensor& flag, handle tensor_lists, handle lr, double eps, bool decoupled,
             double weight_decay) {
  TensorLists lists(tensor_lists, flag, 3);
  const auto batch =
      make_batch<optim::Adagrad>(lists, {0, 1, kNoList, 2}, lr, {}, {eps, weight_decay, decoupled});
  lists.write(stepper(batch, {}));
}

void sgd(handle, const Tensor& flag, handle tensor_lists, double weight_decay, double momentum,
         double dampening, handle lr, bool nesterov, bool first_run, bool decay_after_momentum,
         handle factor) {
  TensorLists lists(tensor_lists, flag, 3, 4);
  const optim::Sgd::Options options{momentum, dampening, weight_decay, nesterov,
                                    decay_after_momentum};
  const auto batch =
      make_batch<optim::Sgd>(lists,
                             {0, 1, lists.count() == 4 ? 3 : kNoList,
                              optim::Sgd::moment_keys(options).count > 0 ? 2 : kNoList},
                             lr, first_run ? 1 : 2, options);
  lists.write(
      stepper(batch, {.unscale = as_scalar(lists, factor, "scale"), .skip = Scalar(lists.flag())}));
}

void novograd(handle, const Tensor& flag, handle tensor_lists, const Tensor& norms, handle lr,
              double beta1, double beta2, double eps, handle step, bool bias_correction,
              double weight_decay, bool grad_averaging, bool decoupled, double norm_type) {
  TensorLists lists(tensor_lists, flag, 3);
  const DType dtype = to_dtype(norms.scalar_type());
  TORCH_CHECK(dtype != DType::kAbsent && norms.dim() == 1 && norms.numel() == lists.length() &&
                  norms.device() == lists.device(),
              "grad_norms must be a vector on ", lists.device(), " with a float for each tensor");
  auto batch = make_batch<optim::NovoGrad>(
      lists, {0, 1, kNoList, 2}, lr, as_scalar(lists, step, "step"),
      {beta1, beta2, eps, weight_decay, optim::NovoGrad::norm_named(norm_type), bias_correction,
       grad_averaging, !decoupled, false});
  auto* statistic = static_cast<char*>(norms.mutable_data_ptr());
  for (optim::Counters& counters : batch.counters) {
    counters.statistic = std::exchange(statistic, statistic + norms.stride(0) * size_of(dtype));
    counters.statistic_dtype = dtype;
  }
  lists.write(stepper(batch, {.overflow = lists.flag()}));
}

// lamb_mp adds found_inf, which it never reads, and inv_scale.
template <class... Scaling>
void lamb(handle, const Tensor& flag, handle tensor_lists, handle lr, double beta1, double beta2,
          double eps, handle step, bool bias_correction, double weight_decay, bool grad_averaging,
          bool decoupled, handle grad_norm, handle max_grad_norm, bool use_nvlamb,
          Scaling... scaling) {
  constexpr bool kMixedPrecision = sizeof...(Scaling) > 0;
  TensorLists lists(tensor_lists, flag, 4, kMixedPrecision ? 5 : 4);
  const auto batch = make_batch<optim::Lamb>(
      lists, {0, 1, lists.count() == 5 ? 4 : kNoList, 2, 3}, lr, as_scalar(lists, step, "step"),
      {{beta1, beta2, eps, weight_decay, decoupled, bias_correction, grad_averaging}, use_nvlamb});
  optim::Gradients gradients{.norm = as_scalar(lists, grad_norm, "global_grad_norm"),
                             .max_norm = as_scalar(lists, max_grad_norm, "max_grad_norm"),
                             .clipping = optim::Clipping::kLamb,
                             .overflow = lists.flag()};
  if constexpr (kMixedPrecision) {
    gradients.unscale = as_scalar(lists, std::array{scaling...}.back(), "inv_scale");
    gradients.skip = Scalar(lists.flag());
  }
  lists.write(stepper(batch, gradients));
}

Tensor update_scale_hysteresis(const Tensor& scale, const Tensor& growth_tracker,
                               const Tensor& hysteresis_tracker, handle found_inf,
                               double growth_factor, double backoff_factor, int32_t growth_interval,
                               int32_t hysteresis) {
  Work work(scale.device());
  const optim::UpdateLossScale task{work.one<float>(scale, "current_scale"),
                                    work.one<int32_t>(growth_tracker, "growth_tracker"),
                                    work.one<int32_t>(hysteresis_tracker, "hysteresis_tracker"),
                                    as_scalar(work, found_inf, "found_inf"),
                                    growth_factor,
                                    backoff_factor,
                                    growth_interval,
                                    hysteresis};
  work.run([&](const auto& backend) { multi_tensor::run_each(backend, task, 1); });
  return scale;
}

}  // namespace

void bind_amp_c(py::module_& module) {
  define(module, "multi_tensor_scale", scale);
  define(module, "multi_tensor_axpby", axpby);
  define(module, "multi_tensor_l2norm", l2norm);
  define(module, "multi_tensor_l2norm_mp", l2norm);
  define(module, "multi_tensor_l2norm_scale", l2norm_scale);
  define(module, "multi_tensor_unscale_l2norm", unscale_l2norm);
  define(module, "multi_tensor_adam", adam);
  define(module, "multi_tensor_adam_capturable", adam_capturable<false>);
  define(module, "multi_tensor_adam_capturable_master", adam_capturable<true>);
  define(module, "multi_tensor_adagrad", adagrad);
  define(module, "multi_tensor_sgd", sgd);
  define(module, "multi_tensor_novograd", novograd);
  define(module, "multi_tensor_lamb", &lamb<>);
  define(module, "multi_tensor_lamb_mp", &lamb<handle, handle>);
  define(module, "update_scale_hysteresis", update_scale_hysteresis);
}

}  // namespace apex::bindings
