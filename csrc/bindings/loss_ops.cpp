// Smooth L1 loss and cross-entropy.
#include <ATen/core/Reduction.h>
#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "bindings/apply_one.h"
#include "bindings/tensor_ops.h"
#include "loss/cross_entropy.h"
#include "loss/smooth_l1.h"

namespace apex::bindings {
namespace {

using at::ScalarType;
using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
namespace Reduction = at::Reduction;

c10::SymIntArrayRef loss_sizes(const Tensor& target, int64_t reduction) {
  return reduction == Reduction::None ? target.sym_sizes() : c10::SymIntArrayRef{};
}

double weight_of_each(const Tensor& input, int64_t reduction) {
  return reduction == Reduction::Mean ? 1.0 / static_cast<double>(input.numel()) : 1;
}

void check_smooth_l1(const Tensor& input, const Tensor& target, double beta) {
  check_operand(input, "the input", input);
  check_operand(target, "the target", input, input.sym_sizes());
  TORCH_CHECK_VALUE(beta >= 0, "beta must not be negative, but is ", beta);
}

template <bool kRun>
Tensor smooth_l1(const Tensor& input, const Tensor& target, int64_t reduction, double beta,
                 ScalarType type) {
  check_smooth_l1(input, target, beta);
  Tensor result = reduction == Reduction::None ? allocate_like<kRun>(input, type)
                                               : allocate<kRun>({}, input, type);
  if constexpr (kRun) {
    Work work(input.device());
    const loss::SmoothL1 function(beta);
    if (reduction == Reduction::None) {
      apply_one(work, loss::SmoothL1Each{{}, function}, {&input, &target, &result});
    } else {
      apply_one(work, loss::SmoothL1Total{{}, function}, {&input, &target},
                total_in(result, weight_of_each(input, reduction)));
    }
  }
  return result;
}

template <bool kRun>
std::vector<Tensor> smooth_l1_backward(const Tensor& upstream, const Tensor& input,
                                       const Tensor& target, int64_t reduction, double beta,
                                       bool needs_dinput, bool needs_dtarget) {
  check_smooth_l1(input, target, beta);
  check_operand(upstream, "the loss's gradient", input, loss_sizes(target, reduction));
  std::vector<Tensor> results;
  if (needs_dinput) results.push_back(allocate_like<kRun>(input, input.scalar_type()));
  if (needs_dtarget) results.push_back(allocate_like<kRun>(input, target.scalar_type()));
  if constexpr (kRun) {
    Work work(input.device());
    const bool reduced = reduction != Reduction::None;
    const loss::SmoothL1Gradient op{{},
                                    loss::SmoothL1(beta),
                                    reduced ? work.scalar(upstream, "the loss's gradient") : 0.0,
                                    weight_of_each(input, reduction)};
    apply_one(
        work, op,
        {&input, &target, reduced ? nullptr : &upstream, needs_dinput ? &results.front() : nullptr,
         needs_dtarget ? &results.back() : nullptr});
  }
  return results;
}

void check_cross_entropy(const Tensor& input, const Tensor& target, double smoothing) {
  check_operand(input, "the input", input);
  TORCH_CHECK_VALUE(
      input.dim() == 2 && target.dim() == 1 && input.sym_size(0) == target.sym_size(0),
      "cross_entropy takes (N, C) logits and N class indices, not shapes ", input.sym_sizes(),
      " and ", target.sym_sizes());
  TORCH_CHECK_TYPE(at::isIntegralType(target.scalar_type(), false),
                   "the target must hold class indices, not ", target.scalar_type());
  TORCH_CHECK(target.device() == input.device(), "the target is on ", target.device(),
              ", but the input is on ", input.device());
  TORCH_CHECK_VALUE(smoothing >= 0 && smoothing <= 1, "label_smoothing must lie in [0, 1], but is ",
                    smoothing);
}

std::array<c10::SymInt, 2> log_sum_exp_sizes(const Tensor& input, int64_t reduction) {
  return {input.sym_size(0) + (reduction == Reduction::Mean ? 1 : 0), 2};
}

loss::CrossEntropy cross_entropy_problem(Executor& executor, const Tensor& input,
                                         const Tensor& target, const Tensor& log_sum_exp,
                                         int64_t ignore_index, double smoothing) {
  const Tensor& logits = input.stride(1) == 1 ? input : executor.keep(input.contiguous());
  const Tensor& labels = executor.keep(target.to(at::kLong).contiguous());
  const loss::CrossEntropy problem{{readable(logits), to_dtype(logits.scalar_type()),
                                    logits.size(0), logits.size(1), logits.stride(0)},
                                   static_cast<const int64_t*>(readable(labels)),
                                   ignore_index,
                                   smoothing,
                                   const_cast<void*>(readable(log_sum_exp))};
  for (int64_t row = 0; input.is_cpu() && row < problem.logits.count; ++row) {
    const int64_t label = problem.labels[row];
    TORCH_CHECK_INDEX(label == ignore_index || (label >= 0 && label < problem.logits.length),
                      "target[", row, "] is ", label, ", but there are ", problem.logits.length,
                      " classes");
  }
  return problem;
}

template <bool kRun>
std::tuple<Tensor, Tensor> cross_entropy(const Tensor& input, const Tensor& target,
                                         int64_t ignore_index, int64_t reduction,
                                         double smoothing) {
  check_cross_entropy(input, target, smoothing);
  const ScalarType math = math_type(input.scalar_type());
  Tensor result = allocate<kRun>(loss_sizes(target, reduction), input, math);
  Tensor log_sum_exp = allocate<kRun>(log_sum_exp_sizes(input, reduction), input, math);
  if constexpr (kRun) {
    Executor executor(input.device());
    const bool reduced = reduction != Reduction::None;
    const loss::CrossEntropyForward problem{
        cross_entropy_problem(executor, input, target, log_sum_exp, ignore_index, smoothing),
        reduced ? executor.allocate<std::byte>(target.numel() * result.element_size())
                : result.mutable_data_ptr(),
        reduced ? result.mutable_data_ptr() : nullptr, reduction == Reduction::Mean};
    executor.run([&](const auto& backend) { loss::run(backend, problem); });
  }
  return {std::move(result), std::move(log_sum_exp)};
}

template <bool kRun>
Tensor cross_entropy_backward(const Tensor& upstream, const Tensor& input, const Tensor& target,
                              const Tensor& log_sum_exp, int64_t ignore_index, int64_t reduction,
                              double smoothing) {
  check_cross_entropy(input, target, smoothing);
  check_operand(upstream, "the loss's gradient", input, loss_sizes(target, reduction));
  check_operand(log_sum_exp, "log_sum_exp", input, log_sum_exp_sizes(input, reduction));
  Tensor dlogits = allocate<kRun>(input.sym_sizes(), input, input.scalar_type());
  if constexpr (kRun) {
    Executor executor(input.device());
    const Tensor weights = upstream.to(math_type(input.scalar_type()));
    Tensor terms = log_sum_exp.to(weights.scalar_type()).contiguous();
    // A hook on saved tensors may have moved them off the grid of their pairs.
    if (reinterpret_cast<uintptr_t>(readable(terms)) % (2 * terms.element_size()) != 0)
      terms = terms.clone();
    const loss::CrossEntropyBackward problem{
        cross_entropy_problem(executor, input, target, terms, ignore_index, smoothing),
        readable(weights), weights.dim() == 0 ? 0 : weights.stride(0), reduction == Reduction::Mean,
        dlogits.mutable_data_ptr()};
    executor.run([&](const auto& backend) { loss::run(backend, problem); });
  }
  return dlogits;
}

struct SmoothL1 : torch::autograd::Function<SmoothL1> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& target,
                        int64_t reduction, double beta, ScalarType type) {
    context->save_for_backward({input, target});
    context->saved_data["options"] = std::tuple(reduction, beta);
    return SmoothL1Op::call_below_autograd(input, target, reduction, beta, type);
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const variable_list saved = context->get_saved_variables();
    const auto [reduction, beta] = context->saved_data["options"].to<std::tuple<int64_t, double>>();
    const Tensor& upstream = incoming[0];
    const bool needs_dinput = context->needs_input_grad(0);
    const bool needs_dtarget = context->needs_input_grad(1);
    variable_list results;
    if (needs_plain_backward(upstream)) {
      const ScalarType math = math_type(upstream.scalar_type());
      const Tensor error = saved[0].to(math).sub(saved[1]);
      Tensor dinput = (beta > 0 ? error.div(beta).clamp(-1, 1) : error.sign()).mul(upstream);
      if (reduction == Reduction::Mean) dinput = dinput.div(error.sym_numel());
      results = {dinput, dinput.neg()};
    } else {
      results = SmoothL1BackwardOp::call(upstream, saved[0], saved[1], reduction, beta,
                                         needs_dinput, needs_dtarget);
    }
    return {needs_dinput ? results.front() : Tensor(),
            needs_dtarget ? results.back() : Tensor(),
            {},
            {},
            {}};
  }
};

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  // log_sum_exp goes out by the side, which spares autograd an output.
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& target,
                        int64_t ignore_index, int64_t reduction, double smoothing,
                        Tensor* log_sum_exp) {
    Tensor result;
    std::tie(result, *log_sum_exp) =
        CrossEntropyOp::call_below_autograd(input, target, ignore_index, reduction, smoothing);
    context->save_for_backward({input, target, *log_sum_exp});
    context->saved_data["options"] = std::tuple(ignore_index, reduction, smoothing);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const variable_list saved = context->get_saved_variables();
    const auto [ignore_index, reduction, smoothing] =
        context->saved_data["options"].to<std::tuple<int64_t, int64_t, double>>();
    const Tensor& upstream = incoming[0];
    const Tensor& input = saved[0];
    if (!needs_plain_backward(upstream)) {
      return {CrossEntropyBackwardOp::call(upstream, input, saved[1], saved[2], ignore_index,
                                           reduction, smoothing),
              {},
              {},
              {},
              {},
              {}};
    }
    const Tensor ignored = saved[1].eq(ignore_index).unsqueeze(1);
    const Tensor labels = saved[1].to(at::kLong).unsqueeze(1).masked_fill(ignored, 0);
    const Tensor softmax = input.masked_fill(ignored, 0).softmax(1, upstream.scalar_type());
    const Tensor wanted = at::full_like(softmax, smoothing)
                              .div(input.sym_size(1))
                              .scatter(1, labels, 1 - smoothing, "add");
    Tensor weights = upstream.unsqueeze(-1);
    if (reduction == Reduction::Mean) weights = weights.div(ignored.logical_not().sum());
    return {softmax.sub(wanted).mul(weights).masked_fill(ignored, 0), {}, {}, {}, {}, {}};
  }
};

Tensor smooth_l1_with_autograd(const Tensor& input, const Tensor& target, int64_t reduction,
                               double beta, ScalarType type) {
  return is_tracked(input) || is_tracked(target)
             ? SmoothL1::apply(input, target, reduction, beta, type)
             : SmoothL1Op::call_below_autograd(input, target, reduction, beta, type);
}

std::tuple<Tensor, Tensor> cross_entropy_with_autograd(const Tensor& input, const Tensor& target,
                                                       int64_t ignore_index, int64_t reduction,
                                                       double smoothing) {
  if (!is_tracked(input))
    return CrossEntropyOp::call_below_autograd(input, target, ignore_index, reduction, smoothing);
  Tensor log_sum_exp;
  Tensor result =
      CrossEntropy::apply(input, target, ignore_index, reduction, smoothing, &log_sum_exp);
  return {std::move(result), std::move(log_sum_exp)};
}

template <bool kRun>
void register_loss_kernels(torch::Library& library) {
  library.impl("smooth_l1", TORCH_FN(smooth_l1<kRun>));
  library.impl("smooth_l1_backward", TORCH_FN(smooth_l1_backward<kRun>));
  library.impl("cross_entropy", TORCH_FN(cross_entropy<kRun>));
  library.impl("cross_entropy_backward", TORCH_FN(cross_entropy_backward<kRun>));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(apex, library) {
  for (const char* schema : {
           "smooth_l1(Tensor input, Tensor target, int reduction, float beta, ScalarType type) -> "
           "Tensor",
           "smooth_l1_backward(Tensor upstream, Tensor input, Tensor target, int reduction, float "
           "beta, bool needs_dinput, bool needs_dtarget) -> Tensor[]",
           "cross_entropy(Tensor input, Tensor target, int ignore_index, int reduction, float "
           "smoothing) -> (Tensor, Tensor)",
           "cross_entropy_backward(Tensor upstream, Tensor input, Tensor target, Tensor "
           "log_sum_exp, int ignore_index, int reduction, float smoothing) -> Tensor",
       }) {
    library.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(apex, CPU, library) { register_loss_kernels<true>(library); }
TORCH_LIBRARY_IMPL(apex, CUDA, library) { register_loss_kernels<true>(library); }
TORCH_LIBRARY_IMPL(apex, Meta, library) { register_loss_kernels<false>(library); }

TORCH_LIBRARY_IMPL(apex, Autograd, library) {
  library.impl("smooth_l1", TORCH_FN(smooth_l1_with_autograd));
  library.impl("cross_entropy", TORCH_FN(cross_entropy_with_autograd));
}

}  // namespace apex::bindings
