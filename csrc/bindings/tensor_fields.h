// What a walk needs of a tensor, straight from its TensorImpl. Each of torch's getters first asks
// whether a subclass overrides it, which would be more than half of a walk's instructions.
#pragma once

#include <cstring>

#include "bindings/executor.h"

namespace apex::bindings {

class TensorFields {
 public:
  explicit TensorFields(const at::Tensor& tensor) : impl_(*tensor.unsafeGetTensorImpl()) {}

  // Whether it is strided, holds its own values, and lies there.
  [[nodiscard]] bool is_dense_on(c10::Device device) const {
    static_assert(std::has_unique_object_representations_v<c10::Device>);
    const std::optional<c10::Device>& own = impl_.*Protected::kDevice;
    return !is_wrapper_or_sparse() && own && std::memcmp(&*own, &device, sizeof(device)) == 0;
  }

  [[nodiscard]] bool is_wrapper_or_sparse() const { return impl_.key_set().has_any(kOtherKinds); }

  // The rest holds only of a tensor that is_dense_on() some device.
  [[nodiscard]] DType dtype() const { return to_dtype(impl_.dtype().toScalarType()); }
  [[nodiscard]] int64_t numel() const { return impl_.*Protected::kNumel; }
  [[nodiscard]] bool is_contiguous() const {
    return impl_.is_contiguous_default(at::MemoryFormat::Contiguous);
  }

  // Sharding wrappers shrink a storage to nothing and leave its tensors' sizes as they were.
  [[nodiscard]] bool has_memory() const {
    return numel() == 0 || impl_.unsafe_storage().nbytes() > 0;
  }

  // Null if there are no elements.
  [[nodiscard]] void* address(DType dtype, bool written) const {
    if (numel() == 0) return nullptr;
    const c10::Storage& storage = impl_.unsafe_storage();
    void* base = written ? storage.mutable_data() : const_cast<void*>(storage.data());
    return static_cast<char*>(base) + impl_.*Protected::kOffset * size_of(dtype);
  }

 private:
  struct Protected : c10::TensorImpl {
    static constexpr auto kDevice = &Protected::device_opt_;
    static constexpr auto kNumel = &Protected::numel_;
    static constexpr auto kOffset = &Protected::storage_offset_;
  };

  static constexpr c10::DispatchKeySet kOtherKinds{
      c10::DispatchKey::Sparse,           c10::DispatchKey::SparseCsr,
      c10::DispatchKey::MkldnnCPU,        c10::DispatchKey::NestedTensor,
      c10::DispatchKey::Python,           c10::DispatchKey::Negative,
      c10::DispatchKey::ZeroTensor,       c10::DispatchKey::Functionalize,
      c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper,
      c10::DispatchKey::Batched};

  const c10::TensorImpl& impl_;
};

}  // namespace apex::bindings
