// Autograd for apex::norm, in C++: a Python Function costs several times the host time.
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "bindings/norm_ops.h"

namespace apex::bindings {
namespace {

using at::ScalarType;
using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<Tensor>;

OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// What the backward pass knows.
struct Saved {
  void store(AutogradContext& context) const {
    context.save_for_backward({values, rstd, mean, weight, bias});
    // Compiled autograd hashes these, and cannot hash a list.
    std::vector<c10::IValue> options{eps,         centered, zero_centered,
                                     from_output, x_type,   residual_type};
    options.insert(options.end(), shape.begin(), shape.end());
    context.saved_data["options"] = c10::ivalue::Tuple::create(std::move(options));
  }

  static Saved load(AutogradContext& context) {
    const variable_list tensors = context.get_saved_variables();
    const auto options = context.saved_data["options"].toTupleRef().elements().asArrayRef();
    at::DimVector shape;
    for (const c10::IValue& size : options.slice(6)) shape.push_back(size.toInt());
    return {tensors[0],
            tensors[1],
            tensors[2],
            tensors[3],
            tensors[4],
            std::move(shape),
            options[0].toDouble(),
            options[1].toBool(),
            options[2].toBool(),
            options[3].toBool(),
            options[4].toScalarType(),
            options[5].toOptional<ScalarType>()};
  }

  Tensor values;  // what was normalised, or y if from_output
  Tensor rstd;
  Tensor mean;
  Tensor weight;
  Tensor bias;
  at::DimVector shape;
  double eps;
  bool centered;
  bool zero_centered;
  bool from_output;
  ScalarType x_type;
  std::optional<ScalarType> residual_type;
};

template <class T>
struct PerInput {
  T x;
  T residual;
  T weight;
  T bias;
};

PerInput<Tensor> fused_gradients(const Saved& saved, const Tensor& dy, const Tensor& dsum,
                                 const PerInput<bool>& needs) {
  const bool shares_dx = needs.x && saved.residual_type == saved.x_type;
  const auto results = NormBackwardOp::call(
      dy, if_defined(dsum), saved.values, saved.rstd, if_defined(saved.mean),
      if_defined(saved.weight), if_defined(saved.bias), saved.shape, saved.eps, saved.centered,
      saved.zero_centered, saved.from_output, needs.x ? std::optional(saved.x_type) : std::nullopt,
      needs.residual && !shares_dx ? saved.residual_type : std::nullopt, needs.weight, needs.bias);
  auto next = results.begin();
  PerInput<Tensor> gradients;
  if (needs.x) gradients.x = *next++;
  if (needs.residual) gradients.residual = shares_dx ? gradients.x : *next++;
  if (needs.weight) gradients.weight = *next++;
  if (needs.bias) gradients.bias = *next++;
  return gradients;
}

// The same in plain operators, for higher derivatives. Where only y was kept, those reach the input
// through y and rstd. Autograd casts the results.
PerInput<Tensor> differentiable_gradients(const Saved& saved, const Tensor& dy, const Tensor& dsum,
                                          const Tensor& drstd, const PerInput<bool>& needs) {
  const ScalarType math = saved.rstd.scalar_type();
  c10::SymDimVector row_sizes(saved.values.sym_sizes());
  at::DimVector dims;
  for (size_t dim = row_sizes.size() - saved.shape.size(); dim < row_sizes.size(); ++dim) {
    row_sizes[dim] = 1;
    dims.push_back(static_cast<int64_t>(dim));
  }
  const auto row_mean = [&](const Tensor& tensor) {
    return tensor.mean(at::IntArrayRef(dims), true);
  };
  Tensor rstd = saved.rstd.reshape_symint(row_sizes);
  const Tensor scale =
      saved.weight.defined() ? saved.weight.to(math).add(saved.zero_centered ? 1 : 0) : Tensor();

  Tensor normalized = saved.values.to(math);
  if (!saved.from_output) {
    if (saved.centered) normalized = normalized.sub(row_mean(normalized));
    rstd = row_mean(normalized.square()).add(saved.eps).rsqrt();
    normalized = normalized.mul(rstd);
  } else {
    const double least = std::max<double>(saved.eps, std::numeric_limits<float>::min());
    if (saved.bias.defined()) normalized = normalized.sub(saved.bias);
    if (scale.defined()) {
      normalized =
          normalized.div(at::where(scale.lt(0), scale.clamp_max(-least), scale.clamp_min(least)));
      const double bound = std::sqrt(c10::multiply_integers(saved.shape));
      normalized = normalized.clamp(-bound, bound);
    }
  }

  const Tensor upstream = dy.to(math);
  const Tensor h = scale.defined() ? upstream.mul(scale) : upstream;
  Tensor slope = row_mean(h.mul(normalized));
  if (drstd.defined()) {
    slope = slope.add(
        drstd.reshape_symint(row_sizes).mul(rstd).div(c10::multiply_integers(saved.shape)));
  }
  Tensor dx = (saved.centered ? h.sub(row_mean(h)) : h).sub(normalized.mul(slope)).mul(rstd);
  if (dsum.defined()) dx = dx.add(dsum);
  return {needs.x ? dx : Tensor(), needs.residual ? dx : Tensor(),
          needs.weight ? upstream.mul(normalized).sum_to_size(saved.shape) : Tensor(),
          needs.bias ? upstream.sum_to_size(saved.shape) : Tensor()};
}

// Every output costs autograd time, so only y and one more pass through it: the sum beside a
// residual, or rstd with memory_efficient. The operator's full `results` go out by the side.
struct Norm : torch::autograd::Function<Norm> {
  static variable_list forward(AutogradContext* context, const Tensor& x,
                               const OptionalTensor& residual, const OptionalTensor& weight,
                               const OptionalTensor& bias, Saved* saved, ScalarType output_type,
                               variable_list* results) {
    *results = NormOp::call_below_autograd(x, residual, weight, bias, saved->shape, saved->eps,
                                           saved->centered, saved->zero_centered,
                                           saved->from_output, output_type);
    const Tensor& y = results->front();
    saved->values = saved->from_output ? y : residual ? results->back() : x;
    saved->rstd = (*results)[1];
    if (saved->centered && !saved->from_output) saved->mean = (*results)[2];
    saved->store(*context);
    context->set_materialize_grads(false);
    if (residual) return {y, results->back()};
    return saved->from_output ? variable_list{y, saved->rstd} : variable_list{y};
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const Saved saved = Saved::load(*context);
    // Absent optional inputs have no edge, so the numbering skips them.
    size_t edge = 0;
    const auto needed = [&](bool present) { return present && context->needs_input_grad(edge++); };
    const PerInput<bool> needs{needed(true), needed(saved.residual_type.has_value()),
                               needed(saved.weight.defined()), needed(saved.bias.defined())};

    const Tensor dy = incoming[0].defined() ? incoming[0] : at::zeros_like(saved.values);
    const Tensor dsum = saved.residual_type ? incoming.back() : Tensor();
    const Tensor drstd = saved.from_output ? incoming[1] : Tensor();
    const bool plain = drstd.defined() || needs_plain_backward(dy) || needs_plain_backward(dsum);
    auto [dx, dresidual, dweight, dbias] =
        plain ? differentiable_gradients(saved, dy, dsum, drstd, needs)
              : fused_gradients(saved, dy, dsum, needs);
    return {std::move(dx), std::move(dresidual), std::move(dweight), std::move(dbias), {}, {}, {}};
  }
};

variable_list norm_with_autograd(const Tensor& x, const OptionalTensor& residual,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 at::IntArrayRef shape, double eps, bool centered,
                                 bool zero_centered, bool memory_efficient,
                                 ScalarType output_type) {
  const auto tracked = [](const OptionalTensor& tensor) { return tensor && is_tracked(*tensor); };
  if (is_tracked(x) || tracked(residual) || tracked(weight) || tracked(bias)) {
    Saved saved{.weight = weight.value_or(Tensor()),
                .bias = bias.value_or(Tensor()),
                .shape = at::DimVector(shape),
                .eps = eps,
                .centered = centered,
                .zero_centered = zero_centered,
                .from_output = memory_efficient,
                .x_type = x.scalar_type(),
                .residual_type = residual ? std::optional(residual->scalar_type()) : std::nullopt};
    variable_list results;
    variable_list outputs = Norm::apply(x, residual, weight, bias, &saved, output_type, &results);
    results.front() = std::move(outputs[0]);
    if (outputs.size() > 1) (residual ? results.back() : results[1]) = std::move(outputs[1]);
    return results;
  }
  return NormOp::call_below_autograd(x, residual, weight, bias, shape, eps, centered, zero_centered,
                                     memory_efficient, output_type);
}

}  // namespace

TORCH_LIBRARY_IMPL(apex, Autograd, library) { library.impl("norm", TORCH_FN(norm_with_autograd)); }

}  // namespace apex::bindings
