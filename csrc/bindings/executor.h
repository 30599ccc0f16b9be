// Connects the torch-free back ends to PyTorch's devices, streams, threads and allocators.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <array>
#include <forward_list>

#include "core/backend.h"
#include "core/scalar.h"

namespace apex::bindings {

// kAbsent for a dtype that no kernel takes.
inline DType to_dtype(at::ScalarType type) {
  static constexpr auto kDTypes = [] {
    std::array<DType, 256> dtypes{};
    dtypes[static_cast<int>(at::kFloat)] = DType::kFloat32;
    dtypes[static_cast<int>(at::kBFloat16)] = DType::kBFloat16;
    dtypes[static_cast<int>(at::kHalf)] = DType::kFloat16;
    dtypes[static_cast<int>(at::kDouble)] = DType::kFloat64;
    return dtypes;
  }();
  return kDTypes[static_cast<uint8_t>(type)];
}

inline at::ScalarType math_type(at::ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

inline bool is_tracked(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

void check_supported(c10::Device device);

// at::empty without the dispatcher, which would be half of its cost.
at::Tensor empty_on(c10::Device device, at::IntArrayRef sizes, at::ScalarType type);

// Runs one call's kernels on one device, and keeps their temporary memory until the call ends.
class Executor : public Scratch {
 public:
  explicit Executor(c10::Device device) : device_(device) { check_supported(device); }
  Executor(const Executor&) = delete;
  virtual ~Executor() = default;

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] bool is_capturing() const;

  // Calls body(backend), with the device current.
  template <class Body>
  void run(Body body) {
#ifdef APEX_WITH_CUDA
    if (device_.is_cuda()) {
      const c10::DeviceGuard guard(device_);
      return body(cuda());
    }
#endif
    body(cpu());
  }

  // A one-element tensor from any device, as this device's kernels can read it.
  Scalar scalar(const at::Tensor& tensor, const char* name);

  [[nodiscard]] at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) const {
    return empty_on(device_, sizes, type);
  }

  const at::Tensor& keep(at::Tensor tensor) { return kept_.emplace_front(std::move(tensor)); }

 private:
  Cpu cpu();
  Cuda cuda();
  void* allocate_bytes(size_t bytes) override;

  c10::Device device_;
  c10::SmallVector<c10::DataPtr, 8> scratch_;
  std::forward_list<at::Tensor> kept_;
};

}  // namespace apex::bindings
