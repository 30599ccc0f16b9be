// What an op sees of a row on the CPU: a few hundred elements at a time.
#pragma once

#include <utility>

#include "core/simd.h"
#include "multi_tensor/strided.h"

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

// For a Strided op. It gathers a tile of each input that is not dense there.
template <class Op, class T>
class GatheringTile : public CacheTile<Op, T> {
 public:
  GatheringTile(Isa isa, const Op& op, const Row<Op::kOperands>& tensors, int row)
      : CacheTile<Op, T>(isa, dense_, row),
        strides_(op.strides),
        tensors_(tensors),
        dense_(tensors) {}

  void load(int64_t first, int64_t size) {
    for (int k = 0; k < Op::kOperands; ++k) {
      dispatch<sizeof(T)>(tensors_.dtype[k], [&]<class S>(Type<S>) {
        S* const data = static_cast<S*>(tensors_.data[k]);
        dense_.data[k] = Op::has(kRead, k) ? gather(k, data, first, size) : data + first;
      });
    }
    CacheTile<Op, T>::load(0, size);
  }

 private:
  static constexpr int64_t kLeastCopied = 16;
  static constexpr int64_t kLead = 256;  // elements

  template <class S>
  S* gather(int k, S* data, uint32_t first, int64_t size) {
    const int64_t step = strides_.steps[k];
    const int64_t line = strides_.line_length;
    int64_t rest_of_line = line - first % strides_.line_length;
    if (step == 1 && rest_of_line >= size) return data + offset(k, first);
    S* const gathered = reinterpret_cast<S*>(gathered_[k]);
    for (int64_t done = 0; done < size; done += std::exchange(rest_of_line, line)) {
      const int64_t count = std::min(rest_of_line, size - done);
      const S* source = data + offset(k, first + done);
      if (step == 1 && count >= kLeastCopied) {
        std::copy_n(source, count, gathered + done);
        continue;
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) {
        __builtin_prefetch(source + (i + kLead) * step);  // or memory would idle while the op works
        gathered[done + i] = source[i * step];
      }
    }
    return gathered;
  }

  [[nodiscard]] uint32_t offset(int k, uint32_t index) const {
    uint32_t total = 0;
    strides_.for_each_term(
        [&](const uint32_t* distances, auto count_of) { total += count_of(index) * distances[k]; });
    return total;
  }

  const Strides<Op::kOperands>& strides_;
  const Row<Op::kOperands>& tensors_;
  Row<Op::kOperands> dense_;  // the current tile
  alignas(64) std::byte gathered_[Op::kOperands][kLongTile * sizeof(T)];
};

// For an op that writes in a single pass, on 16-bit operands. Converting inside that pass overlaps
// the conversions with the wait for memory.
template <class Op, Signature kTypes>
class DirectTile {
 public:
  using Value = float;
  static constexpr bool kOnCpu = true;
  const int row;

  // fp32 needs no conversion, and beside fp32 moments one does not show.
  static constexpr bool is_worthwhile() {
    const auto is_narrow = [](int k) { return size_of(dtype_of(kTypes, k)) == 2; };
    if (Op::kSinglePass) return count(is_narrow) > 0;
    return Op::kSinglePassLacks != 0 && count([&](int k) { return !is_narrow(k); }) == 0;
  }

  static bool takes(Isa isa, const Row<Op::kOperands>& tensors) {
    for (int k = 0; k < Op::kOperands; ++k) {
      const bool is_absent = tensors.dtype[k] == DType::kAbsent;
      if (is_lacking(k) ? !is_absent : is_absent && Op::has(kWrite, k)) return false;
    }
    return has_types<Op, kTypes>(tensors) && (!has_halves() || simd::converts_halves(isa));
  }

  DirectTile(Isa isa, const Row<Op::kOperands>& tensors, int row)
      : row(row), isa_(isa), tensors_(tensors) {}

  [[nodiscard]] DType dtype(int k) const {
    return is_lacking(k) ? DType::kAbsent : tensors_.dtype[k];
  }

  void load(int64_t first, int64_t size) {
    first_ = first;
    size_ = size;
  }

  void store() const {}

  template <class Body>
  void each(Body body) const {
    int64_t done = 0;
    if constexpr (has_halves()) {
      done = by_vectors(body, Operands{});
    } else if constexpr (count([](int k) { return dtype_of(kTypes, k) != kBF16; }) == 0) {
      done = by_pairs(body, Operands{});
    }
    simd::for_each(size_ - done,
                   [done, single = by_index(body, Operands{})](int64_t i) { single(done + i); });
  }

  template <class Combine, class Term>
  [[nodiscard]] float fold(Combine combine, Term term) const {
    if constexpr (has_halves()) {
      CacheTile<Op, float> converted(isa_, tensors_, row);
      converted.load(first_, size_);
      return converted.fold(combine, term);
    } else {
      return simd::fold<float>(size_, combine, by_index(term, Operands{}));
    }
  }

 private:
  using Operands = std::make_integer_sequence<int, Op::kOperands>;
  template <int k>
  using Stored = StorageOf<dtype_of(kTypes, k)>;

  static constexpr bool is_lacking(int k) { return (Op::kSinglePassLacks >> k & 1) != 0; }
  static constexpr bool has(Access access, int k) { return Op::has(access, k) && !is_lacking(k); }

  template <class Predicate>
  static constexpr int count(Predicate predicate) {
    int total = 0;
    for (int k = 0; k < Op::kOperands; ++k) total += !is_lacking(k) && predicate(k);
    return total;
  }

  static constexpr bool has_halves() {
    return count([](int k) { return dtype_of(kTypes, k) == kF16; }) > 0;
  }

  template <int k>
  [[nodiscard]] Stored<k>* start() const {
    static Stored<k> zeros[kLongTile];
    return dtype(k) == DType::kAbsent ? zeros : static_cast<Stored<k>*>(tensors_.data[k]) + first_;
  }

  // A body that returns a term writes nothing.
  template <class Body, int... k>
  [[nodiscard]] auto by_index(Body body, std::integer_sequence<int, k...> /*operands*/) const {
    return [body, ... stored = start<k>()](int64_t i) {
      float values[] = {(has(kRead, k) ? widen(stored[i]) : 0)...};
      if constexpr (std::is_void_v<decltype(body(values[k]...))>) {
        body(values[k]...);
        ((has(kWrite, k) && (stored[i] = narrow<Stored<k>>(values[k]), true)), ...);
      } else {
        return body(values[k]...);
      }
    };
  }

  // Runs the body on the whole vectors, and returns how many elements that was.
  template <class Body, int... k>
  [[nodiscard]] int64_t by_vectors(Body body, std::integer_sequence<int, k...> /*operands*/) const {
    const int64_t end = size_ - size_ % simd::kVectorLanes;
    [&, body](Stored<k>*... stored) {
      for (int64_t first = 0; first < end; first += simd::kVectorLanes) {
        float values[Op::kOperands][simd::kVectorLanes] = {};
        ((has(kRead, k) ? simd::widen_vector(stored + first, values[k]) : void()), ...);
        simd::for_each_lane([&](int i) { body(values[k][i]...); });
        ((has(kWrite, k) ? simd::narrow_vector(stored + first, values[k]) : void()), ...);
      }
    }(start<k>()...);
    return end;
  }

  // The same on pairs of bf16, whose conversions move no element out of its lane.
  template <class Body, int... k>
  [[nodiscard]] int64_t by_pairs(Body body, std::integer_sequence<int, k...> /*operands*/) const {
    simd::for_each(size_ / 2, [body, ... stored = start<k>()](int64_t i) {
      float lows[Op::kOperands] = {};
      float highs[Op::kOperands] = {};
      ((has(kRead, k) ? simd::widen_pair(stored + 2 * i, lows[k], highs[k]) : void()), ...);
      body(lows[k]...);
      body(highs[k]...);
      ((has(kWrite, k) ? simd::narrow_pair(stored + 2 * i, lows[k], highs[k]) : void()), ...);
    });
    return size_ / 2 * 2;
  }

  Isa isa_;
  const Row<Op::kOperands>& tensors_;
  int64_t first_ = 0;
  int64_t size_ = 0;
};

// Calls visit(tile) with the fastest kind that takes the row.
template <class T, class Op, Signature... kTypes, class Visit>
void with_tile(Isa isa, const Op& op, const Row<Op::kOperands>& tensors, int row,
               Signatures<kTypes...> /*fast*/, Visit visit) {
  [[maybe_unused]] const auto visit_directly = [&]<Signature kCandidate>() {
    if constexpr (std::same_as<T, float> && DirectTile<Op, kCandidate>::is_worthwhile()) {
      if (!DirectTile<Op, kCandidate>::takes(isa, tensors)) return false;
      DirectTile<Op, kCandidate> tile(isa, tensors, row);
      visit(tile);
      return true;
    }
    return false;
  };
  if ((visit_directly.template operator()<kTypes>() || ...)) return;
  if constexpr (Op::kStrided) {
    GatheringTile<Op, T> tile(isa, op, tensors, row);
    visit(tile);
  } else {
    CacheTile<Op, T> tile(isa, tensors, row);
    visit(tile);
  }
}

}  // namespace apex::multi_tensor::on_cpu
