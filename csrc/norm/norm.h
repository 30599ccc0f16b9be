// LayerNorm and RMSNorm over the rows of a matrix. RMSNorm is the form that has no mean.
//
// Either every operand is fp64 or none is. Statistics are in the maths type.
#pragma once

#include "core/backend.h"
#include "type_shim.h"

namespace apex::norm {

struct Vector {
  void* data = nullptr;
  DType dtype = DType::kAbsent;

  APEX_HD explicit operator bool() const { return dtype != DType::kAbsent; }
};

struct Matrix : Vector {
  int64_t stride = 0;  // between rows, in elements
};

// On the GPU, each row of each matrix must lie against the 16-byte grid as it would in a new
// contiguous tensor. Then one set of vector accesses serves them all, at any width.
inline bool is_in_phase(const Matrix& matrix, int64_t width) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && (matrix.stride - width) % 8 == 0;
}

struct Problem {
  int64_t rows;
  int64_t width;
  double eps;
  bool centered;       // LayerNorm
  bool zero_centered;  // the scale is 1 + weight
  Vector weight;
  Vector bias;  // only beside a weight of its own dtype that is not zero-centred
  void* rstd;
  void* mean;  // null for RMSNorm, and for a backward pass that works from the output

  // The scale is the weight, or else zero, plus this.
  [[nodiscard]] APEX_HD float scale_offset() const { return zero_centered || !weight ? 1 : 0; }
};

struct Forward : Problem {
  Matrix x;
  Matrix residual;
  Matrix sum;  // x + residual, which as stored is what gets normalised
  Matrix y;

  template <class T>
  APEX_HD void record(int64_t row, T row_mean, T row_rstd) const {
    static_cast<T*>(rstd)[row] = row_rstd;
    if (centered) static_cast<T*>(mean)[row] = row_mean;
  }
};

// The pairs of input and output dtype that have a backward kernel. Widen any other to fp32.
constexpr bool has_backward(DType input, DType output) {
  return output != DType::kBits16 &&
         (input == output || (input == DType::kFloat32 && size_of(output) == 2));
}

struct Backward : Problem {
  DType input_dtype;  // of what was normalised, and of dsum and dx
  bool from_output;   // `saved` is y, rather than what was normalised; there is no dsum then
  Matrix saved;
  Matrix dy;
  Matrix dsum;
  Matrix dx;
  Matrix dx_narrow;  // dx again, in dy's dtype where that is narrower
  Vector dweight;
  Vector dbias;
};

// All of these need rows > 0 and width > 0.
void run(const Cpu& cpu, const Forward& problem);
void run(const Cpu& cpu, const Backward& problem);
void run(const Cuda& cuda, const Forward& problem);
void run(const Cuda& cuda, const Backward& problem);

// The element-wise formulas, shared by both back ends.

template <class T>
APEX_HD T inverse_deviation(T variance, T eps) {
#ifdef __CUDA_ARCH__
  return rsqrt(variance + eps);
#else
  return 1 / std::sqrt(variance + eps);
#endif
}

// Undoes the scale. Near a scale of zero only rounding error is left, so the divisor's magnitude is
// raised to eps, and the result is held to sqrt(width), which no normalised value exceeds.
template <class T>
class Unscale {
 public:
  APEX_HD explicit Unscale(const Problem& problem)
      : least_(max_or_nan(static_cast<T>(problem.eps), std::numeric_limits<T>::min())),
        bound_(std::sqrt(static_cast<T>(problem.width))) {}

  APEX_HD T operator()(T value, T scale) const {
    const T result =
        divide(value, std::abs(scale) >= least_ ? scale : (scale < 0 ? -least_ : least_));
    return result > bound_ ? bound_ : (result < -bound_ ? -bound_ : result);
  }

 private:
  APEX_HD static T divide(T a, T b) {
#ifdef __CUDA_ARCH__
    if constexpr (std::same_as<T, float>) return __fdividef(a, b);  // within 2 ulps
#endif
    return a / b;
  }

  T least_;
  T bound_;
};

// dx = rstd * (h - mean(h) - normalized * mean(h * normalized)), where h = dy * scale.
template <class T>
struct InputGradient {
  APEX_HD InputGradient(bool centered, T rstd, T mean_h, T mean_projection)
      : rstd(rstd), offset(centered ? -rstd * mean_h : 0), slope(-rstd * mean_projection) {}

  APEX_HD T operator()(T h, T normalized) const { return rstd * h + (slope * normalized + offset); }

  T rstd;
  T offset;
  T slope;
};

}  // namespace apex::norm
