// Checks, allocation and dtype conversions around the norm kernels.
#include "bindings/norm_ops.h"

#include <ATen/TensorUtils.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include "norm/norm.h"

namespace apex::bindings {
namespace {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool given(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

void check_optional(const OptionalTensor& tensor, const char* name, const Tensor& x,
                    c10::SymIntArrayRef sizes) {
  if (given(tensor)) check_operand(*tensor, name, x, sizes);
}

// Returns the number of rows.
c10::SymInt check_shapes(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                         at::IntArrayRef shape) {
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  const c10::SymIntArrayRef trailing = c10::fromIntArrayRefSlow(shape);
  TORCH_CHECK(!shape.empty() && sizes.size() >= shape.size() &&
                  sizes.slice(sizes.size() - shape.size()) == trailing,
              "the input's shape ", sizes, " must end with normalized_shape ", shape);
  check_operand(x, "the input", x);
  check_optional(weight, "the weight", x, trailing);
  check_optional(bias, "the bias", x, trailing);
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : sizes.slice(0, sizes.size() - shape.size())) rows *= size;
  return rows;
}

// Presents tensors as the kernels take them. The usual ones pass as they are; the rest are copied.
class Operands : public Executor {
 public:
  Operands(const Tensor& x, int64_t rows, at::IntArrayRef shape, ScalarType math)
      : Executor(x.device()), rows_(rows), width_(c10::multiply_integers(shape)), math_(math) {}

  [[nodiscard]] bool is_empty() const { return rows_ == 0 || width_ == 0; }

  // The kernels do not mix fp64 with other types.
  [[nodiscard]] ScalarType storable(ScalarType type) const {
    return math_ == at::kDouble || type == at::kDouble ? math_ : type;
  }

  norm::Problem problem(const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                        bool centered, bool zero_centered) {
    norm::Problem result{rows_, width_, eps, centered, zero_centered};
    if (!given(bias)) {
      if (given(weight)) result.weight = vector(*weight, storable(weight->scalar_type()));
    } else if (given(weight) && !zero_centered) {
      const ScalarType type =
          storable(c10::promoteTypes(weight->scalar_type(), bias->scalar_type()));
      result.weight = vector(*weight, type);
      result.bias = vector(*bias, type);
    } else {
      result.zero_centered = false;
      result.weight = vector(
          keep(given(weight) ? weight->to(math_).add(1) : empty(bias->sizes(), math_).fill_(1)),
          math_);
      result.bias = vector(*bias, math_);
    }
    return result;
  }

  void* statistic(const Tensor& tensor) { return vector(tensor, math_).data; }

  norm::Matrix input(const OptionalTensor& tensor) {
    return given(tensor) ? input(*tensor, tensor->scalar_type()) : norm::Matrix{};
  }

  norm::Matrix input(const Tensor& tensor, ScalarType as) {
    const std::optional<int64_t> stride = row_stride(tensor);
    if (tensor.scalar_type() == storable(as) && stride) {
      const norm::Matrix matrix{view(tensor), *stride};
      if (device().is_cpu() || norm::is_in_phase(matrix, width_)) return matrix;
    }
    return {view(copy(tensor, storable(as))), width_};
  }

  // Has the kernel write `tensor` in the type `as`; finish() converts where that is not its own.
  norm::Matrix output(const Tensor& tensor, ScalarType as) {
    last_output_ =
        tensor.scalar_type() == storable(as) ? tensor : empty(tensor.sizes(), storable(as));
    if (!last_output_.is_same(tensor)) repeat_last_output(tensor);
    return {view(last_output_), width_};
  }

  void repeat_last_output(const Tensor& tensor) { converted_.emplace_back(tensor, last_output_); }

  void finish() const {
    for (const auto& [result, written] : converted_) result.copy_(written);
  }

 private:
  norm::Vector vector(const Tensor& tensor, ScalarType type) {
    return view(tensor.scalar_type() == type && tensor.is_contiguous() ? tensor
                                                                       : copy(tensor, type));
  }

  static norm::Vector view(const Tensor& tensor) {
    return {const_cast<void*>(readable(tensor)), to_dtype(tensor.scalar_type())};
  }

  const Tensor& copy(const Tensor& tensor, ScalarType type) {
    return keep(empty(tensor.sizes(), type).copy_(tensor));
  }

  // Nothing unless each row is contiguous and they are evenly spaced.
  [[nodiscard]] std::optional<int64_t> row_stride(const Tensor& tensor) const {
    if (tensor.is_contiguous()) return width_;
    const auto strides =
        at::detail::computeStride(tensor.sizes(), tensor.strides(), at::DimVector{rows_, width_});
    return strides && (*strides)[1] == 1 ? std::optional((*strides)[0]) : std::nullopt;
  }

  const int64_t rows_;
  const int64_t width_;
  const ScalarType math_;
  Tensor last_output_;
  std::vector<std::pair<Tensor, Tensor>> converted_;
};

template <bool kRun>
std::vector<Tensor> forward(const Tensor& x, const OptionalTensor& residual,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            at::IntArrayRef shape, double eps, bool centered, bool zero_centered,
                            bool memory_efficient, ScalarType output_type) {
  const c10::SymInt rows = check_shapes(x, weight, bias, shape);
  check_optional(residual, "the residual", x, x.sym_sizes());
  TORCH_CHECK(to_dtype(output_type) != DType::kAbsent, "a norm cannot return ", output_type);
  TORCH_CHECK_VALUE(!given(residual) || !memory_efficient,
                    "memory_efficient saves nothing beside a residual: the sum is kept anyway");
  const ScalarType sum_type = given(residual)
                                  ? c10::promoteTypes(x.scalar_type(), residual->scalar_type())
                                  : x.scalar_type();
  const ScalarType math = math_type(c10::promoteTypes(sum_type, output_type));

  std::vector<Tensor> results;
  results.reserve(4);
  results.push_back(allocate<kRun>(x.sym_sizes(), x, output_type));
  results.push_back(allocate<kRun>({rows}, x, math));
  if (centered) results.push_back(allocate<kRun>({rows}, x, math));
  if (given(residual)) results.push_back(allocate<kRun>(x.sym_sizes(), x, sum_type));
  if constexpr (kRun) {
    Operands operands(x, rows.expect_int(), shape, math);
    if (operands.is_empty()) {
      for (const Tensor& result : results) result.zero_();
      return results;
    }
    norm::Forward problem{
        operands.problem(weight, bias, eps, centered, zero_centered),
        operands.input(x, x.scalar_type()), operands.input(residual),
        given(residual) ? operands.output(results.back(), sum_type) : norm::Matrix{},
        operands.output(results[0], output_type)};
    problem.rstd = results[1].mutable_data_ptr();
    problem.mean = centered ? results[2].mutable_data_ptr() : nullptr;
    operands.run([&](const auto& backend) { norm::run(backend, problem); });
    operands.finish();
  }
  return results;
}

template <bool kRun>
std::vector<Tensor> backward(const Tensor& dy, const OptionalTensor& dsum, const Tensor& saved,
                             const Tensor& rstd, const OptionalTensor& mean,
                             const OptionalTensor& weight, const OptionalTensor& bias,
                             at::IntArrayRef shape, double eps, bool centered, bool zero_centered,
                             bool from_output, std::optional<ScalarType> dx_type,
                             std::optional<ScalarType> second_dx_type, bool needs_dweight,
                             bool needs_dbias) {
  const c10::SymInt rows = check_shapes(saved, weight, bias, shape);
  const bool reads_mean = centered && !from_output;
  check_operand(dy, "the output's gradient", saved, saved.sym_sizes());
  check_optional(dsum, "the sum's gradient", saved, saved.sym_sizes());
  check_operand(rstd, "rstd", saved, {rows});
  check_optional(reads_mean ? mean : std::nullopt, "the mean", saved, {rows});
  TORCH_CHECK(!reads_mean || given(mean), "LayerNorm's backward pass needs the mean");
  TORCH_CHECK(!from_output || !given(dsum), "there is no residual with memory_efficient");
  TORCH_CHECK((!needs_dweight || given(weight)) && (!needs_dbias || given(bias)),
              "an absent weight or bias has no gradient");

  std::vector<Tensor> results;
  results.reserve(4);
  for (const auto type : {dx_type, second_dx_type}) {
    if (type) results.push_back(allocate<kRun>(saved.sym_sizes(), saved, *type));
  }
  const size_t input_gradients = results.size();
  if (needs_dweight)
    results.push_back(allocate<kRun>(weight->sym_sizes(), saved, weight->scalar_type()));
  if (needs_dbias) results.push_back(allocate<kRun>(bias->sym_sizes(), saved, bias->scalar_type()));
  if constexpr (kRun) {
    const ScalarType math = math_type(rstd.scalar_type());
    Operands operands(saved, rows.expect_int(), shape, math);
    if (operands.is_empty()) {
      for (const Tensor& result : results) result.zero_();
      return results;
    }
    const ScalarType y_type = operands.storable(dy.scalar_type());
    ScalarType x_type =
        operands.storable(from_output ? dx_type.value_or(y_type) : saved.scalar_type());
    if (!norm::has_backward(to_dtype(x_type), to_dtype(y_type))) x_type = at::kFloat;

    norm::Backward problem{operands.problem(weight, bias, eps, centered, zero_centered)};
    problem.rstd = operands.statistic(rstd);
    problem.mean = reads_mean ? operands.statistic(*mean) : nullptr;
    problem.input_dtype = to_dtype(x_type);
    problem.from_output = from_output;
    problem.saved = operands.input(saved, from_output ? y_type : x_type);
    problem.dy = operands.input(dy, y_type);
    if (given(dsum)) problem.dsum = operands.input(*dsum, x_type);
    for (const Tensor& dx : at::TensorList(results).slice(0, input_gradients)) {
      if (dx.scalar_type() == y_type && y_type != x_type && !problem.dx_narrow) {
        problem.dx_narrow = operands.output(dx, y_type);
      } else if (!problem.dx) {
        problem.dx = operands.output(dx, x_type);
      } else {
        operands.repeat_last_output(dx);
      }
    }
    if (needs_dweight)
      problem.dweight = operands.output(results[input_gradients], weight->scalar_type());
    if (needs_dbias) problem.dbias = operands.output(results.back(), bias->scalar_type());
    operands.run([&](const auto& backend) { norm::run(backend, problem); });
    operands.finish();
  }
  return results;
}

template <bool kRun>
void register_norm_kernels(torch::Library& library) {
  library.impl("norm", TORCH_FN(forward<kRun>));
  library.impl("norm_backward", TORCH_FN(backward<kRun>));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(apex, library) {
  library.def(
      "norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, int[] shape, float eps, "
      "bool centered, bool zero_centered, bool memory_efficient, ScalarType output_type) -> "
      "Tensor[]",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "norm_backward(Tensor dy, Tensor? dsum, Tensor saved, Tensor rstd, Tensor? mean, "
      "Tensor? weight, Tensor? bias, int[] shape, float eps, bool centered, bool zero_centered, "
      "bool from_output, ScalarType? dx_type, ScalarType? second_dx_type, bool needs_dweight, "
      "bool needs_dbias) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(apex, CPU, library) { register_norm_kernels<true>(library); }
TORCH_LIBRARY_IMPL(apex, CUDA, library) { register_norm_kernels<true>(library); }
TORCH_LIBRARY_IMPL(apex, Meta, library) { register_norm_kernels<false>(library); }

}  // namespace apex::bindings
