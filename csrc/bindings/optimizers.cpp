// Each optimizer's step: how its Python options become its rule's.
#include "bindings/module.h"
#include "bindings/optimizer_step.h"
#include "optim/adagrad.h"
#include "optim/adam.h"
#include "optim/lamb.h"
#include "optim/novograd.h"
#include "optim/sgd.h"

namespace apex::bindings {
namespace {

template <Literal kName>
bool flag(py::handle optimizer) {
  return optimizer.attr(interned<kName>()).template cast<bool>();
}

auto configure_adam(py::handle optimizer) {
  return [decoupled = flag<"adam_w_mode">(optimizer),
          eps_inside_sqrt = flag<"eps_inside_sqrt">(optimizer)](const ParamGroup& group) {
    optim::Adam::Options options = adam_options(group, decoupled);
    options.eps_inside_sqrt = eps_inside_sqrt;
    options.amsgrad = group.flag<"amsgrad">();
    options.maximize = group.flag<"maximize">();
    return options;
  };
}

auto configure_adagrad(py::handle optimizer) {
  return [decoupled = flag<"adagrad_w_mode">(optimizer)](const ParamGroup& group) {
    return optim::Adagrad::Options{.eps = group.number<"eps">(),
                                   .weight_decay = group.number<"weight_decay">(),
                                   .decoupled = decoupled};
  };
}

auto configure_sgd(py::handle optimizer) {
  return [after_momentum = flag<"wd_after_momentum">(optimizer)](const ParamGroup& group) {
    return optim::Sgd::Options{.momentum = group.number<"momentum">(),
                               .dampening = group.number<"dampening">(),
                               .weight_decay = group.number<"weight_decay">(),
                               .nesterov = group.flag<"nesterov">(),
                               .decay_after_momentum = after_momentum};
  };
}

auto configure_lamb(py::handle optimizer) {
  return [decoupled = flag<"adam_w_mode">(optimizer),
          always_trust_ratio = flag<"use_nvlamb">(optimizer)](const ParamGroup& group) {
    optim::Lamb::Options options{adam_options(group, decoupled), always_trust_ratio};
    options.adam.grad_averaging = group.flag<"grad_averaging">(true);
    return options;
  };
}

auto configure_novograd(py::handle optimizer) {
  return [inside_moment = flag<"reg_inside_moment">(optimizer)](const ParamGroup& group) {
    const auto [beta1, beta2] = group.betas();
    return optim::NovoGrad::Options{
        .beta1 = beta1,
        .beta2 = beta2,
        .eps = group.number<"eps">(),
        .weight_decay = group.number<"weight_decay">(),
        .norm = optim::NovoGrad::norm_named(group.number<"norm_type">()),
        .bias_correction = group.flag<"bias_correction">(true),
        .grad_averaging = group.flag<"grad_averaging">(true),
        .decay_inside_moment = inside_moment,
        .start_from_first_norm = !group.flag<"init_zero">()};
  };
}

const at::Tensor* as_local_tensor(py::handle object) {
  const at::Tensor* shard = shard_in(object);
  return shard != nullptr ? shard : as_tensor(object);
}

// Between moments as numbers and as int8 codes with their scales. A missing moment is None.
void recode_moments(const py::tuple& numbers, const py::tuple& codes, const at::Tensor& scales,
                    bool encode) {
  std::array<const at::Tensor*, 6> tensors{};
  unsigned coded = 0;
  for (int k = 0; k < 3; ++k) {
    tensors[k] = as_local_tensor(numbers[k]);
    tensors[3 + k] = as_local_tensor(codes[k]);
    if (tensors[3 + k] != nullptr) coded |= 8U << k;
  }
  if (coded == 0) return;
  Work work(scales.device());
  const auto row = work.row(tensors, encode ? coded : coded >> 3, coded);
  const std::array rows{optim::Int8Moments::with_scales(
      row, work.scales(scales, optim::Int8Moments::blocks(row.numel)))};
  work.write([&](const auto& backend) {
    encode ? apply(backend, optim::EncodeMoments{}, rows)
           : apply(backend, optim::DecodeMoments{}, rows);
  });
}

}  // namespace

void bind_optimizers(py::module_& module) {
  define(module, "recode_moments", recode_moments);
  module.attr("BLOCK_SIZE") = multi_tensor::kBlockSize;
  define_step<optim::Adam>(module, "adam_step", configure_adam);
  define_step<optim::Adagrad>(module, "adagrad_step", configure_adagrad);
  define_step<optim::Sgd>(module, "sgd_step", configure_sgd);
  define_step<optim::Lamb>(module, "lamb_step", configure_lamb, optim::Clipping::kLamb);
  define_step<optim::NovoGrad>(module, "novograd_step", configure_novograd);
}

}  // namespace apex::bindings
