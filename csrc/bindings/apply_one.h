// Runs an op of the multi-tensor engine on single tensors of one shape.
#pragma once

#include <algorithm>
#include <optional>

#include "bindings/operator.h"
#include "bindings/work.h"
#include "multi_tensor/strided.h"

namespace apex::bindings {

// The axes of more than one element, innermost first: in the results, or else in the inputs.
template <size_t N>
at::DimVector axes_in_memory_order(const Tensors<N>& tensors, unsigned written) {
  const auto distance = [&](int64_t axis) {
    int64_t total = 0;
    for (size_t k = 0; k < N; ++k) {
      if (written == 0 || (written >> k & 1) != 0) total += tensors[k]->stride(axis);
    }
    return total;
  };
  at::DimVector axes;
  for (int64_t axis = 0; axis < tensors[0]->dim(); ++axis) {
    if (tensors[0]->size(axis) > 1) axes.push_back(axis);
  }
  std::ranges::sort(axes, {}, distance);
  return axes;
}

// Nothing if the tensors are dense and line up, or if they are beyond what Strides can describe.
template <size_t N, class Strides = multi_tensor::Strides<N>>
std::optional<Strides> strides_of(const Tensors<N>& tensors, unsigned written) {
  const auto is_contiguous = [](const at::Tensor* x) { return x == nullptr || x->is_contiguous(); };
  if (std::ranges::all_of(tensors, is_contiguous) || !std::in_range<int>(tensors[0]->numel()))
    return std::nullopt;
  Strides result{};
  std::array<int64_t, N> next{};  // where a dense axis would go on
  std::array<int64_t, N> last{};  // the greatest offsets
  int64_t elements = 1;
  for (const int64_t axis : axes_in_memory_order(tensors, written)) {
    const int64_t size = tensors[0]->size(axis);
    typename Strides::Level level{Divisor(elements), {}};
    for (size_t k = 0; k < N; ++k) {
      const int64_t stride = tensors[k] != nullptr ? tensors[k]->stride(axis) : elements;
      level.jumps[k] = stride - std::exchange(next[k], size * stride);
      last[k] += (size - 1) * stride;
    }
    if (elements == 1) {
      std::ranges::copy(level.jumps, result.steps);
    } else if (std::ranges::max(level.jumps) != 0) {
      if (result.depth == Strides::kMaxLevels) return std::nullopt;
      result.levels[result.depth++] = level;
    }
    elements *= size;
    if (result.depth == 0) result.line_length = elements;
  }
  const bool is_dense = result.depth == 0 && std::ranges::count(result.steps, 1) == N;
  if (is_dense || !std::in_range<uint32_t>(std::ranges::max(last))) return std::nullopt;
  return result;
}

// The operands have been checked. The first is there, and those that are written are new, dense
// and laid out alike.
template <class Op>
void apply_one(Work& work, const Op& op, const Tensors<Op::kOperands>& tensors,
               const multi_tensor::NormOutputs& outputs = {}) {
  const auto run = [&]<class Form>(const Form& form, const multi_tensor::Row<Op::kOperands>& row) {
    const multi_tensor::Rows<Form> rows(&row, 1);
    work.run([&](const auto& backend) {
      if constexpr (Op::kTerms > 0) {
        apply(backend, form, rows, {backend, rows, outputs});
      } else {
        apply(backend, form, rows);
      }
    });
  };
  unsigned written = 0;
  for (int k = 0; k < Op::kOperands; ++k) {
    if (Op::has(multi_tensor::kWrite, k) && tensors[k] != nullptr) written |= 1U << k;
  }
  const auto strides = strides_of(tensors, written);
  if (!strides) return run(op, work.row(tensors, written));
  multi_tensor::Row<Op::kOperands> row{.numel = tensors[0]->numel()};
  for (int k = 0; k < Op::kOperands; ++k) {
    if (tensors[k] == nullptr) continue;
    row.data[k] = const_cast<void*>(readable(*tensors[k]));
    row.dtype[k] = to_dtype(tensors[k]->scalar_type());
  }
  run(multi_tensor::Strided<Op>{op, *strides}, row);
}

// Has an op's sum, times `factor`, go to a new tensor.
inline multi_tensor::NormOutputs total_in(const at::Tensor& result, double factor = 1) {
  return {.total = result.mutable_data_ptr(),
          .total_dtype = to_dtype(result.scalar_type()),
          .factor = factor};
}

}  // namespace apex::bindings
