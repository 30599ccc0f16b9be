// What an op sees of a row on the CPU: a few hundred elements at a time.
#pragma once

#include <utility>

#include "core/simd.h"
#include "multi_tensor/apply.h"

namespace apex::multi_tensor::on_cpu {

inline constexpr int64_t kLongTile = 512;

// For any op and dtypes. Narrow operands are converted into buffers that stay in the L1 cache.
template <class Op, class T>
class CacheTile {
 public:
  using Value = T;
  static constexpr bool kOnCpu = true;
  const int row;

  CacheTile(Isa isa, const Row<Op::kOperands>& tensors, int row)
      : row(row), isa_(isa), tensors_(tensors) {}

  [[nodiscard]] DType dtype(int operand) const { return tensors_.dtype[operand]; }

  void load(int64_t first, int64_t size) {
    const bool is_first = size_ == 0;
    first_ = first;
    size_ = size;
    for (int k = 0; k < Op::kOperands; ++k) {
      windows_[k] = {isa_, tensors_.data[k], dtype(k), first, size, buffers_[k]};
      // What an op may write to an absent operand it cannot rely on, so that is zeroed just once.
      if (!Op::has(kRead, k) || (dtype(k) == DType::kAbsent && !is_first)) continue;
      if (!is_special(k)) {
        windows_[k].load();
      } else {
        convert_special(k, [](auto& stored, T* values, int64_t count) {
          simd::for_each(count, [values, value = widen(stored)](int64_t i) { values[i] = value; });
        });
      }
    }
  }

  void store() {
    for (int k = 0; k < Op::kOperands; ++k) {
      if (!Op::has(kWrite, k)) continue;
      if (!is_special(k)) {
        windows_[k].store();
      } else {
        convert_special(
            k, []<class S>(S& stored, T* values, int64_t) { stored = narrow<S>(*values); });
      }
    }
  }

  template <class Body>
  void each(Body body) {
    simd::for_each(size_, by_index(body, Operands{}));
  }

  template <class Combine, class Term>
  T fold(Combine combine, Term term) {
    return simd::fold<T>(size_, combine, by_index(term, Operands{}));
  }

  template <int... k, class Body>
  void each_of(Body body) {
    simd::for_each(size_,
                   [body, first = static_cast<uint32_t>(first_), ... values = windows_[k].values()](
                       int64_t i) { body(first + static_cast<uint32_t>(i), values[i]...); });
  }

  // The values must not be negative or NaN, and then their bits order as they do.
  template <int k>
  void share_block_maximum() {
    std::fill(buffers_[k] + size_, buffers_[k] + round_up(size_, kBlockSize), T{0});
    for (T* block = buffers_[k]; block < buffers_[k] + size_; block += kBlockSize) {
      int32_t peak = 0;
      for (int i = 0; i < kBlockSize; ++i) peak = std::max(peak, bit_cast<int32_t>(block[i]));
      std::fill_n(block, kBlockSize, bit_cast<T>(peak));
    }
  }

 private:
  using Operands = std::make_integer_sequence<int, Op::kOperands>;

  [[nodiscard]] bool is_special(int k) const {
    return Op::has(kBytes | kPerBlock, k) && dtype(k) != DType::kAbsent;
  }

  // Calls convert(a stored value, the buffered ones that it stands for, their count).
  template <class Convert>
  void convert_special(int k, Convert convert) {
    if constexpr (Op::any_has(kBytes | kPerBlock)) {
      if (Op::has(kBytes, k)) {
        simd::for_each(size_, [convert, out = buffers_[k],
                               bytes = static_cast<Bits8*>(tensors_.data[k]) + first_](int64_t i) {
          convert(bytes[i], out + i, 1);
        });
      } else {
        auto* const stored = static_cast<BFloat16*>(tensors_.data[k]) + Op::count(kPerBlock, k);
        for (int64_t i = 0; i < size_; i += kBlockSize) {
          convert(stored[(first_ + i) / kBlockSize * Op::count(kPerBlock)], buffers_[k] + i,
                  kBlockSize);
        }
      }
    }
  }

  template <class Body, int... k>
  auto by_index(Body body, std::integer_sequence<int, k...> /*operands*/) {
    return [body, ... values = windows_[k].values()](int64_t i) { return body(values[i]...); };
  }

  Isa isa_;
  const Row<Op::kOperands>& tensors_;
  int64_t first_ = 0;
  int64_t size_ = 0;
  simd::Window<T> windows_[Op::kOperands];
  alignas(64) T buffers_[Op::kOperands][kLongTile];
};

// For an op that writes in a single pass, on fp32 and bf16. Converting inside that pass overlaps
// the conversions with the wait for memory.
template <class Op, Signature kTypes>
class DirectTile {
 public:
  using Value = float;
  static constexpr bool kOnCpu = true;
  const int row;

  // The others need no conversion, or one that does not vectorise well inside a loop.
  static constexpr bool is_worthwhile() {
    bool has_bf16 = false;
    for (int k = 0; k < Op::kOperands; ++k) {
      if (dtype_of(kTypes, k) == kF16) return false;
      has_bf16 |= dtype_of(kTypes, k) == kBF16;
    }
    return Op::kSinglePass && has_bf16;
  }

  DirectTile(const Row<Op::kOperands>& tensors, int row) : row(row), tensors_(tensors) {}

  [[nodiscard]] DType dtype(int operand) const { return tensors_.dtype[operand]; }

  void load(int64_t first, int64_t size) {
    first_ = first;
    size_ = size;
  }

  void store() const {}

  template <class Body>
  void each(Body body) const {
    simd::for_each(size_, by_index(body, Operands{}));
  }

  template <class Combine, class Term>
  [[nodiscard]] float fold(Combine combine, Term term) const {
    return simd::fold<float>(size_, combine, by_index(term, Operands{}));
  }

 private:
  using Operands = std::make_integer_sequence<int, Op::kOperands>;
  template <int k>
  using Stored = std::conditional_t<dtype_of(kTypes, k) == kBF16, BFloat16, float>;

  template <int k>
  [[nodiscard]] Stored<k>* start() const {
    static_assert(!Op::has(kOptional, k) || !Op::has(kWrite, k));
    static Stored<k> zeros[kLongTile];
    return dtype(k) == DType::kAbsent ? zeros : static_cast<Stored<k>*>(tensors_.data[k]) + first_;
  }

  // A body that returns a term writes nothing.
  template <class Body, int... k>
  [[nodiscard]] auto by_index(Body body, std::integer_sequence<int, k...> /*operands*/) const {
    return [body, ... stored = start<k>()](int64_t i) {
      float values[] = {(Op::has(kRead, k) ? widen(stored[i]) : 0)...};
      if constexpr (std::is_void_v<decltype(body(values[k]...))>) {
        body(values[k]...);
        ((Op::has(kWrite, k) && (stored[i] = narrow<Stored<k>>(values[k]), true)), ...);
      } else {
        return body(values[k]...);
      }
    };
  }

  const Row<Op::kOperands>& tensors_;
  int64_t first_ = 0;
  int64_t size_ = 0;
};

// Calls visit(tile) with the fastest kind that takes the row.
template <class T, class Op, Signature... kTypes, class Visit>
void with_tile(Isa isa, const Row<Op::kOperands>& tensors, int row, Signatures<kTypes...> /*fast*/,
               Visit visit) {
  [[maybe_unused]] const auto visit_directly = [&]<Signature kCandidate>() {
    if constexpr (std::same_as<T, float> && DirectTile<Op, kCandidate>::is_worthwhile()) {
      if (!has_types<Op, kCandidate>(tensors)) return false;
      DirectTile<Op, kCandidate> tile(tensors, row);
      visit(tile);
      return true;
    }
    return false;
  };
  if ((visit_directly.template operator()<kTypes>() || ...)) return;
  CacheTile<Op, T> tile(isa, tensors, row);
  visit(tile);
}

}  // namespace apex::multi_tensor::on_cpu
