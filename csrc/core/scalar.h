#pragma once

#include "type_shim.h"

namespace apex {

// A number that is either known on the host or read from the kernel's own device when it runs.
// The second kind needs no synchronisation and stays live in a CUDA graph.
class Scalar {
 public:
  Scalar() = default;
  Scalar(double value) : value_(value) {}
  explicit Scalar(const float* address) : address_(address), source_(Source::kFloat32) {}
  explicit Scalar(const double* address) : address_(address), source_(Source::kFloat64) {}
  explicit Scalar(const int32_t* address) : address_(address), source_(Source::kInt32) {}

  [[nodiscard]] bool on_host() const { return source_ == Source::kHost; }

  [[nodiscard]] Scalar reciprocal() const {
    Scalar result = *this;
    result.inverted_ = !inverted_;
    return result;
  }

  template <std::floating_point T = double>
  [[nodiscard]] APEX_HD T get() const {
    const T value = source_ == Source::kHost      ? static_cast<T>(value_)
                    : source_ == Source::kFloat32 ? read<T, float>()
                    : source_ == Source::kFloat64 ? read<T, double>()
                                                  : read<T, int32_t>();
    return inverted_ ? 1 / value : value;
  }

 private:
  enum class Source : uint8_t { kHost, kFloat32, kFloat64, kInt32 };

  template <class T, class Stored>
  [[nodiscard]] APEX_HD T read() const {
    return static_cast<T>(*static_cast<const Stored*>(address_));
  }

  union {
    double value_ = 0;
    const void* address_;
  };
  Source source_ = Source::kHost;
  bool inverted_ = false;
};

}  // namespace apex
