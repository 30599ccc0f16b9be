// What lets one function body compile for both the CPU and the GPU.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __CUDACC__
#define APEX_HD __host__ __device__ __forceinline__
// Lets a template call a lambda that exists only on the side that it is used from.
#define APEX_CALLS_BACK _Pragma("nv_exec_check_disable")
#else
#define APEX_HD inline
#define APEX_CALLS_BACK
#endif

namespace apex {

template <class To, class From>
APEX_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <std::integral T>
APEX_HD constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <std::integral T>
APEX_HD constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <std::floating_point T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <std::floating_point T>
APEX_HD bool is_finite(T value) {
  return std::abs(value) <= std::numeric_limits<T>::max();
}

// Unlike fmax, this keeps a NaN from either side.
template <std::floating_point T>
APEX_HD T max_or_nan(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  const T greater = a > b ? a : b;  // on its own, this needs no branch
  return a != a ? a : greater;
}

// Sets an overflow flag that other threads may be setting too.
APEX_HD void raise_flag(int32_t* flag) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile int32_t*>(flag) = 1;
#else
  __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
#endif
}

// For what only the GPU can see. As with PyTorch's own assertions, the CUDA context is lost.
APEX_HD void fail_on_device([[maybe_unused]] const char* message) {
#ifdef __CUDA_ARCH__
  __assert_fail(message, __FILE__, __LINE__, "apex");
#endif
}

}  // namespace apex
