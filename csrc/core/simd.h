// CPU building blocks: plain loops that the compiler vectorises, once per instruction set.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/backend.h"
#include "type_shim.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace apex::simd {

// Flattening inlines the whole of `body`, so no wide instruction leaks into a shared function.
#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")]] void run_avx512(
    const Body& body) {
  body();
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma,f16c")]] void run_avx2(const Body& body) {
  body();
}
#endif

template <class Body>
[[gnu::flatten]] void run_baseline(const Body& body) {
  body();
}

// Runs `body` as compiled for `isa`.
template <class Body>
void run([[maybe_unused]] Isa isa, const Body& body) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return run_avx512(body);
  if (isa == Isa::kAvx2) return run_avx2(body);
#endif
  run_baseline(body);
}

// Iterations must be independent.
template <class Body>
void for_each(int64_t count, Body body) {
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64_t i = 0; i < count; ++i) body(i);
}

inline constexpr int kFoldLanes = 64;  // several registers, to cover the latency of an addition
inline constexpr int kCacheLineBytes = 64;

// Combines the lanes by halves.
template <class T, int kLanes, class Combine>
T fold_lanes(T (&lanes)[kLanes], Combine combine) {
#pragma GCC unroll 6
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for_each(half, [&](int64_t i) { lanes[i] = combine(lanes[i], lanes[i + half]); });
  }
  return lanes[0];
}

// Combines term(0) ... term(count - 1) in an order that depends on `count` alone.
template <class T, class Combine, class Term>
T fold(int64_t count, Combine combine, Term term, T identity = -T{0}) {
  constexpr int kLanes = kFoldLanes;
  T lanes[kLanes];
  for_each(kLanes, [&](int64_t i) { lanes[i] = identity; });
  int64_t first = 0;
  const auto accumulate = [&](int64_t i) { lanes[i] = combine(lanes[i], term(first + i)); };
  for (; first + kLanes <= count; first += kLanes) for_each(kLanes, accumulate);
  // In masked vectors: a compiler's scalar remainder would take most of a short row's time.
  constexpr int kMaskedLanes = 16;
  for (int64_t lane = 0; first + lane < count; lane += kMaskedLanes) {
    const int rest = count - first - lane;
#pragma omp simd
    for (int i = 0; i < kMaskedLanes; ++i)
      lanes[lane + i] = combine(lanes[lane + i], i < rest ? term(first + lane + i) : identity);
  }
  return fold_lanes(lanes, combine);
}

// Of two neighbouring bf16 values.
inline void widen_pair(const void* stored, float& low, float& high) {
  uint32_t bits;
  std::memcpy(&bits, stored, sizeof(bits));
  low = bit_cast<float>(bits << 16);
  high = bit_cast<float>(bits & 0xffff0000);
}

inline void narrow_pair(void* stored, float low, float high) {
  const uint32_t bits = round_to_bfloat16(low) >> 16 | (round_to_bfloat16(high) & 0xffff0000);
  std::memcpy(stored, &bits, sizeof(bits));
}

inline constexpr int kVectorLanes = 8;

// Unrolled first, the loop would not be vectorised.
template <class Body>
void for_each_lane(Body body) {
#pragma omp simd
  for (int i = 0; i < kVectorLanes; ++i) body(i);
}

template <class S>
void widen_vector(const S* stored, float* values) {
  for_each_lane([=](int i) { values[i] = widen(stored[i]); });
}

template <class S>
void narrow_vector(S* stored, const float* values) {
  for_each_lane([=](int i) { stored[i] = narrow<S>(values[i]); });
}

// Whether vectors of fp16 may use the instructions below, which compilers do not choose.
constexpr bool converts_halves(Isa isa) { return isa != Isa::kBaseline; }

#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] inline void widen_vector(const Half* stored, float* values) {
  _mm256_storeu_ps(values,
                   _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(stored))));
}

[[gnu::target("avx2,f16c")]] inline void narrow_vector(Half* stored, const float* values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(stored),
                   _mm256_cvtps_ph(_mm256_loadu_ps(values), _MM_FROUND_TO_NEAREST_INT));
}

// A compiler would copy fp32 in two halves, and the whole vector's load would wait for both stores.
[[gnu::target("avx2")]] inline void widen_vector(const float* stored, float* values) {
  _mm256_storeu_ps(values, _mm256_loadu_ps(stored));
}

[[gnu::target("avx2")]] inline void narrow_vector(float* stored, const float* values) {
  _mm256_storeu_ps(stored, _mm256_loadu_ps(values));
}
#endif

// A run of elements of any dtype, seen as an array of T: the memory itself where it holds T,
// otherwise `buffer`, which load() and store() convert to and from.
template <std::floating_point T>
class Window {
 public:
  Window() = default;
  Window(Isa isa, const void* data, DType dtype, int64_t first, int64_t count, T* buffer)
      : memory_(const_cast<char*>(static_cast<const char*>(data)) + first * size_of(dtype)),
        values_(dtype == kDTypeOf<T> ? static_cast<T*>(memory_) : buffer),
        count_(count),
        dtype_(dtype),
        isa_(isa) {}

  [[nodiscard]] T* values() const { return values_; }

  T* load() const {  // NOLINT(modernize-use-nodiscard): also called for its effect
    // Plain zeros would compile to a string instruction, whose start costs a quarter of a tile.
    if (dtype_ == DType::kAbsent) for_each(count_, [out = values_](int64_t i) { out[i] = -T{0}; });
    convert<true>();
    return values_;
  }

  void store() const { convert<false>(); }

 private:
  template <bool kWidens>
  void convert() const {
    dispatch<sizeof(T) / 2>(dtype_, [&]<class S>(Type<S>) {
      auto* stored = static_cast<S*>(memory_);
      int64_t done = 0;
      if constexpr (std::same_as<S, Half> && std::same_as<T, float>) {
        const int64_t end = converts_halves(isa_) ? count_ - kVectorLanes : -1;
        for (T* const values = values_; done <= end; done += kVectorLanes)
          (kWidens ? widen_vector(stored + done, values + done)
                   : narrow_vector(stored + done, values + done));
      }
      for_each(count_ - done, [stored = stored + done, values = values_ + done](int64_t i) {
        if constexpr (kWidens) {
          values[i] = widen(stored[i]);
        } else {
          stored[i] = narrow<S>(values[i]);
        }
      });
    });
  }

  void* memory_;
  T* values_;
  int64_t count_;
  DType dtype_;
  Isa isa_;
};

}  // namespace apex::simd
