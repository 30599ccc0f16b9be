#include "bindings/work.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

namespace apex::bindings {
namespace {

// Whether `tensor` has its elements in the same places as `dense`.
bool lines_up(const at::Tensor& tensor, const at::Tensor& dense) {
  if (tensor.is_contiguous() && dense.is_contiguous()) return true;
  if (tensor.sizes() != dense.sizes()) return false;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != dense.stride(dim)) return false;
  }
  return true;
}

}  // namespace

void Work::refuse(int operand, const at::Tensor& tensor, const at::Tensor& lead) const {
  throw OperandError{operand, explain(tensor, lead)};
}

std::string Work::explain(const at::Tensor& tensor, const at::Tensor& lead) const {
  if (tensor.layout() != at::kStrided)
    return c10::str("is sparse or opaque (", tensor.layout(), ")");
  if (TensorFields(tensor).is_wrapper_or_sparse()) {
    return "is a tensor subclass or wrapper, which holds no memory of its own";
  }
  if (to_dtype(tensor.scalar_type()) == DType::kAbsent && lead.scalar_type() != at::kChar) {
    return c10::str("has dtype ", tensor.scalar_type(),
                    ", not float16, bfloat16, float32 or float64");
  }
  if (tensor.device() != device()) {
    return c10::str("is on ", tensor.device(), ", but the tensors it goes with are on ", device());
  }
  if (tensor.numel() != lead.numel()) {
    return c10::str("has shape ", tensor.sizes(), ", but goes with a tensor of shape ",
                    lead.sizes());
  }
  return "has no memory: its storage was resized to 0 bytes";
}

void Work::line_up(std::span<const at::Tensor* const> tensors, unsigned written,
                   const at::Tensor& lead, void** data) {
  const c10::NoGradGuard no_grad;
  const at::Tensor model =
      lead.is_non_overlapping_and_dense() ? lead : at::empty_like(lead, at::kMeta);
  for (size_t k = 0; k < tensors.size(); ++k) {
    if (tensors[k] == nullptr || lines_up(*tensors[k], model)) continue;
    const at::Tensor& original = *tensors[k];
    const at::Tensor& copy = keep(at::empty_like(model, original.options()));
    copy.copy_(original.reshape(model.sizes()));
    data[k] = copy.data_ptr();
    if ((written >> k & 1) == 0) continue;
    if (at::has_internal_overlap(original) == at::MemOverlap::Yes) {
      throw OperandError{static_cast<int>(k), "is an expanded view, whose elements share memory"};
    }
    staged_.push_back({original, copy});
  }
}

void Work::begin_writes() {
  // An atomic increment waits for its miss alone, while these plain reads overlap theirs.
  for (const c10::TensorImpl* tensor : changing_) {
    if (tensor->version_counter().enabled()) tensor->version_counter().current_version();
  }
  for (c10::TensorImpl* tensor : changing_) tensor->bump_version();
  changing_.clear();
}

void Work::write_back() {
  if (staged_.empty()) return;
  const c10::NoGradGuard no_grad;
  for (const auto& [original, copy] : staged_) original.copy_(copy.reshape(original.sizes()));
  staged_.clear();
}

at::Tensor combine_norms(at::TensorList norms, double p) {
  if (norms.empty()) return at::zeros({});
  if (norms.size() == 1) return norms[0];
  std::vector<at::Tensor> gathered;
  for (const at::Tensor& norm : norms) gathered.push_back(norm.to(norms[0].device()));
  return at::linalg_vector_norm(at::stack(gathered), p);
}

}  // namespace apex::bindings
