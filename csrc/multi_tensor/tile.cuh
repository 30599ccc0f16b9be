// One GPU thread's share of a chunk, in registers.
#pragma once

#include <utility>

#include "core/lanes.cuh"
#include "core/pack.cuh"
#include "multi_tensor/strided.h"
#include "multi_tensor/table.cuh"

namespace apex::multi_tensor {

// Access for a whole, aligned chunk whose dtypes are `kTypes`: 16 bytes of the widest at a time.
template <class Op, Signature kTypes>
struct VectorAccess {
  static constexpr int kLanes = std::min(Op::kElements, kPackBytes / widest(kTypes, Op::kOperands));

  __device__ static DType dtype(DType actual, int operand) {
    return Op::has(kOptional, operand) && actual == DType::kAbsent ? DType::kAbsent
                                                                   : dtype_of(kTypes, operand);
  }
  __device__ bool covers(int /*element*/) const { return true; }
};

// Access for any other chunk: one element at a time, which coalesces at any alignment.
struct ScalarAccess {
  static constexpr int kLanes = 1;
  int size;

  __device__ static DType dtype(DType actual, int /*operand*/) { return actual; }
  __device__ bool covers(int element) const {
    return element * kBlockThreads < size - static_cast<int>(threadIdx.x);
  }
};

// The same, for inputs that are not dense.
template <class Op>
struct StridedAccess : ScalarAccess {
  __device__ StridedAccess(const Strides<Op::kOperands>& strides, uint32_t chunk_begin, int size)
      : ScalarAccess{size} {
    strides.for_each_term([&](const uint32_t* distances, auto count_of) {
#pragma unroll
      for (int i = 0; i < Op::kElements; ++i) {
        const uint32_t count = count_of(chunk_begin + i * kBlockThreads + threadIdx.x);
#pragma unroll
        for (int k = 0; k < Op::kOperands; ++k) offsets[k][i] += count * distances[k];
      }
    });
  }

  uint32_t offsets[Op::kOperands][Op::kElements] = {};
};

template <class Op, class T, class AccessType>
class ThreadTile {
 public:
  using Value = T;
  static constexpr bool kOnCpu = false;
  const int row;

  __device__ ThreadTile(const Entry<Op>& tensors, int row, int64_t chunk_begin,
                        const AccessType& access)
      : row(row), tensors_(tensors), first_(chunk_begin + threadIdx.x * kLanes), access_(access) {}

  __device__ DType dtype(int operand) const {
    if (!Op::has(kUpdate, operand)) return DType::kAbsent;
    return AccessType::dtype(tensors_.dtype[operand], operand);
  }

  __device__ void load() {
    for_each_pack(kRead, [&]<class S>(int k, int i, const S* address) {
      if constexpr (kWidensLate<S>) {
        values_[k][i] = __uint_as_float(*reinterpret_cast<const uint16_t*>(address));
      } else {
        load_pack<kLanes>(address, &values_[k][i]);
      }
    });
    for_each_operand(kRead, [&]<class S>(int k, S* /*data*/) {
      if constexpr (kWidensLate<S>) {
#pragma unroll
        for (T& value : values_[k]) value = widen(S{static_cast<uint16_t>(__float_as_uint(value))});
      }
    });
    for_each_block(kRead, [&](int k, int i, const BFloat16* address) {
      const float value = widen(*address);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values_[k][i + lane] = value;
    });
  }

  __device__ void store() const {
    for_each_pack(kWrite, [&]<class S>(int k, int i, S* address) {
      store_pack<kLanes>(address, &values_[k][i]);
    });
    for_each_block(kWrite, [&](int k, int i, BFloat16* address) {
      if (threadIdx.x % kThreadsPerBlockValue == 0) *address = narrow<BFloat16>(values_[k][i]);
    });
  }

  template <class Body>
  __device__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < Op::kElements; ++i) {
      if (access_.covers(i)) call(body, i, std::make_integer_sequence<int, Op::kOperands>{});
    }
  }

  template <class Combine, class Term>
  __device__ T fold(Combine combine, Term term) {
    T total = 0;
    each([&](auto&... values) { total = combine(total, term(values...)); });
    return total;
  }

  // Also on elements past the row's end, which are zeros.
  template <int... k, class Body>
  __device__ void each_of(Body body) {
#pragma unroll
    for (int i = 0; i < Op::kElements; ++i) {
      const int lane = i % kLanes;
      body(static_cast<uint32_t>(first_) + (i - lane) * kBlockThreads + lane, values_[k][i]...);
    }
  }

  template <int k>
  __device__ void share_block_maximum() {
#pragma unroll
    for (int i = 0; i < Op::kElements; i += kLanes) {
      T* const values = &values_[k][i];
      T peak = values[0];
#pragma unroll
      for (int lane = 1; lane < kLanes; ++lane) peak = max(peak, values[lane]);
      peak = reduce_lanes<kThreadsPerBlockValue>(peak, [](T a, T b) { return max(a, b); });
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = peak;
    }
  }

 private:
  static constexpr int kLanes = AccessType::kLanes;
  static constexpr int kThreadsPerBlockValue = kBlockSize / kLanes;
  // Where dtypes are branches, converting one operand would hold up the loads of the next.
  template <class S>
  static constexpr bool kWidensLate = kLanes == 1 && sizeof(S) == 2 && std::same_as<T, float>;

  template <class Body>
  __device__ void for_each_operand(Access access, Body body) const {
#pragma unroll
    for (int k = 0; k < Op::kOperands; ++k) {
      if (!Op::has(access, k) || Op::has(kPerBlock, k)) continue;
      const auto visit = [&]<class S>(Type<S>) {
        body(k, static_cast<S*>(tensors_.data[Entry<Op>::slot(k)]));
      };
      if (!Op::has(kBytes, k)) {
        dispatch<std::min<int>(sizeof(T), kPackBytes / kLanes)>(dtype(k), visit);
      } else if constexpr (Op::any_has(kBytes)) {
        if (dtype(k) != DType::kAbsent) visit(Type<Bits8>{});
      }
    }
  }

  template <class Body>
  __device__ void for_each_pack(Access access, Body body) const {
    for_each_operand(access, [&]<class S>(int k, S* data) {
#pragma unroll
      for (int i = 0; i < Op::kElements; i += kLanes) {
        S* address = data + first_ + i * kBlockThreads;
        if constexpr (Op::kStrided) {
          if (access == kRead) address = data + access_.offsets[k][i];
        }
        if (access_.covers(i)) body(k, i, address);
      }
    });
  }

  template <class Body>
  __device__ void for_each_block(Access access, Body body) const {
#pragma unroll
    for (int k = 0; k < Op::kOperands; ++k) {
      if (!Op::has(access, k) || !Op::has(kPerBlock, k)) continue;
      constexpr int kStride = Op::count(kPerBlock);
      auto* const first = static_cast<BFloat16*>(tensors_.data[Entry<Op>::slot(k)]) +
                          static_cast<uint64_t>(first_) / kBlockSize * kStride +
                          Op::count(kPerBlock, k);
#pragma unroll
      for (int i = 0; i < Op::kElements; i += kLanes) {
        if (access_.covers(i)) body(k, i, first + i * (kBlockThreads / kBlockSize) * kStride);
      }
    }
  }

  template <class Body, int... k>
  __device__ void call(Body& body, int i, std::integer_sequence<int, k...>) {
    body(values_[k][i]...);
  }

  const Entry<Op>& tensors_;
  const int64_t first_;
  const AccessType access_;
  T values_[Op::kOperands][Op::kElements] = {};
};

}  // namespace apex::multi_tensor
