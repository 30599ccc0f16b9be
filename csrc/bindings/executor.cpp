#include "bindings/executor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/core/CPUAllocator.h>

#ifdef APEX_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace apex::bindings {

namespace {

c10::Allocator* allocator_for(c10::Device device) {
#ifdef APEX_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::CUDACachingAllocator::get();
#endif
  check_supported(device);
  return c10::GetCPUAllocator();
}

// PyTorch's own choice, so that ATEN_CPU_CAPABILITY steers both.
Isa cpu_isa() {
  static const Isa isa = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Isa::kAvx512 : name == "AVX2" ? Isa::kAvx2 : Isa::kBaseline;
  }();
  return isa;
}

}  // namespace

void check_supported(c10::Device device) {
  TORCH_CHECK(device.is_cpu() || device.is_cuda(), "apex runs on CPU and CUDA tensors, not on ",
              device);
#ifndef APEX_WITH_CUDA
  TORCH_CHECK(device.is_cpu(),
              "apex-fused was built without CUDA, and got a CUDA tensor. In its source folder, "
              "with APEX_CPU_ONLY unset, run `pip install .`, or `APEX_PYPI_NVCC=1 pip install .` "
              "if you have no CUDA toolkit.");
#endif
}

Cpu Executor::cpu() {
  return {*this, cpu_isa(), [](int64_t count, int64_t grain, const Cpu::RangeBody& body) {
            at::parallel_for(0, count, grain, body);
          }};
}

#ifdef APEX_WITH_CUDA
Cuda Executor::cuda() { return {*this, c10::cuda::getCurrentCUDAStream(device_.index())}; }
#endif

bool Executor::is_capturing() const {
#ifdef APEX_WITH_CUDA
  if (device_.is_cuda()) {
    const c10::DeviceGuard guard(device_);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

void* Executor::allocate_bytes(size_t bytes) {
  return scratch_.emplace_back(allocator_for(device_)->allocate(bytes)).get();
}

at::Tensor empty_on(c10::Device device, at::IntArrayRef sizes, at::ScalarType type) {
  const c10::DeviceGuard guard(device);
  const c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, allocator_for(device), keys, type, std::nullopt);
}

Scalar Executor::scalar(const at::Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.numel() == 1, name, " must have one element, but has shape ", tensor.sizes());
  if (tensor.is_cpu()) return tensor.item<double>();
  if (tensor.device() == device_) {
    switch (tensor.scalar_type()) {
      case at::kFloat: return Scalar(tensor.const_data_ptr<float>());
      case at::kDouble: return Scalar(tensor.const_data_ptr<double>());
      case at::kInt: return Scalar(tensor.const_data_ptr<int32_t>());
      default: break;
    }
  }
  return Scalar(keep(tensor.detach().to(device_, at::kDouble)).const_data_ptr<double>());
}

}  // namespace apex::bindings
