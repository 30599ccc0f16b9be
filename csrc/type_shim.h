// The one place where a run-time dtype becomes a C++ type.
//
// Maths is compiled per maths type (float or double), not per storage type. Kernels dispatch on the
// storage type around their loads and stores; where the dtype is a constant, the branch folds away.
#pragma once

#include "core/half.h"

namespace apex {

// The upper four bits are the element size.
enum class DType : uint8_t {
  kAbsent = 0x00,  // an optional operand that is not there: reads as zero, drops writes
  kBits8 = 0x10,   // only where an op says so: dispatch() does not know it
  kBFloat16 = 0x20,
  kFloat16 = 0x21,
  kBits16 = 0x22,
  kFloat32 = 0x40,
  kFloat64 = 0x80,
};

APEX_HD constexpr int size_of(DType dtype) { return static_cast<int>(dtype) >> 4; }

template <class Storage>
inline constexpr DType kDTypeOf = std::same_as<Storage, double>     ? DType::kFloat64
                                  : std::same_as<Storage, float>    ? DType::kFloat32
                                  : std::same_as<Storage, Half>     ? DType::kFloat16
                                  : std::same_as<Storage, BFloat16> ? DType::kBFloat16
                                                                    : DType::kBits16;

// The reverse, up to 32 bits.
template <DType kDType>
using StorageOf = std::conditional_t<
    kDType == DType::kFloat32, float,
    std::conditional_t<kDType == DType::kFloat16, Half,
                       std::conditional_t<kDType == DType::kBFloat16, BFloat16, Bits16>>>;

template <class T>
struct Type {};

// Calls body(Type<Storage>{}), or nothing for kAbsent. The caller vouches that elements have at
// most kMaxBytes, and gets no code for wider ones.
APEX_CALLS_BACK
template <int kMaxBytes = 8, class Body>
APEX_HD void dispatch(DType dtype, Body&& body) {
  if constexpr (kMaxBytes >= 8) {
    if (dtype == DType::kFloat64) return body(Type<double>{});
  }
  if constexpr (kMaxBytes >= 4) {
    if (dtype == DType::kFloat32) return body(Type<float>{});
  }
  if (dtype == DType::kBFloat16) return body(Type<BFloat16>{});
  if (dtype == DType::kFloat16) return body(Type<Half>{});
  if (dtype == DType::kBits16) return body(Type<Bits16>{});
}

// The same for tensors of numbers, which opaque bits are not.
template <class Body>
void dispatch_number(DType dtype, Body&& body) {
  dispatch(dtype, [&]<class S>(Type<S> type) {
    if constexpr (!std::same_as<S, Bits16>) body(type);
  });
}

template <class Storage>
using MathOf = decltype(widen(Storage{}));

// Calls body(Type<T>{}) with the type that arithmetic on `dtype` uses.
APEX_CALLS_BACK
template <class Body>
APEX_HD void dispatch_math(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(Type<double>{}) : body(Type<float>{});
}

template <std::floating_point T>
APEX_HD T load_element(const void* data, DType dtype, int64_t index) {
  T value = 0;
  dispatch(dtype, [&]<class S>(Type<S>) {
    value = static_cast<T>(widen(static_cast<const S*>(data)[index]));
  });
  return value;
}

template <std::floating_point T>
APEX_HD void store_element(void* data, DType dtype, int64_t index, T value) {
  dispatch(dtype, [&]<class S>(Type<S>) { static_cast<S*>(data)[index] = narrow<S>(value); });
}

}  // namespace apex
