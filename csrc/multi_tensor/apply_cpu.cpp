// The CPU traversal: one work list across all tensors, split evenly by elements.
#include <utility>
#include <vector>

#include "core/simd.h"
#include "multi_tensor/instances.h"

namespace apex::multi_tensor {
namespace {

// With AVX-512 memory is the limit, and short tiles with a prefetch keep many operands' streams
// going side by side: 15-35% faster on two Zen 5 cores. With less, arithmetic is the limit, and the
// overhead of both costs 40% on two Zen 3 cores.
constexpr int64_t kLongTile = 512;
constexpr int64_t kShortTile = 128;
constexpr int64_t kPrefetchDistance = 256;
constexpr int64_t kMinElementsPerThread = 32768;

template <class Op, class T>
class CacheTile {
 public:
  using Value = T;
  static constexpr bool kOnCpu = true;
  const int row;

  CacheTile(const Row<Op::kOperands>& tensors, int row) : row(row), tensors_(tensors) {}

  [[nodiscard]] DType dtype(int operand) const { return tensors_.dtype[operand]; }

  void load(int64_t first, int64_t size) {
    const bool is_first = size_ == 0;
    first_ = first;
    size_ = size;
    for (int k = 0; k < Op::kOperands; ++k) {
      windows_[k] = {tensors_.data[k], dtype(k), first, size, buffers_[k]};
      // What an op may write to an absent operand it cannot rely on, so that is zeroed just once.
      if (!Op::has(kRead, k) || (Op::has(kWrite, k) && dtype(k) == DType::kAbsent && !is_first))
        continue;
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
        for (int64_t i = 0; i < size_; i += kBlockSize) {
          convert(static_cast<BFloat16*>(tensors_.data[k])[(first_ + i) / kBlockSize],
                  buffers_[k] + i, kBlockSize);
        }
      }
    }
  }

  template <class Body, int... k>
  auto by_index(Body body, std::integer_sequence<int, k...> /*operands*/) {
    return [body, ... values = windows_[k].values()](int64_t i) { return body(values[i]...); };
  }

  const Row<Op::kOperands>& tensors_;
  int64_t first_ = 0;
  int64_t size_ = 0;
  simd::Window<T> windows_[Op::kOperands];
  alignas(64) T buffers_[Op::kOperands][kLongTile];
};

template <class Op>
void prefetch(const Row<Op::kOperands>& tensors, int64_t begin, int64_t end) {
  for (int k = 0; k < Op::kOperands; ++k) {
    if (Op::has(kPerBlock, k)) continue;
    const int bytes = size_of(tensors.dtype[k]);
    for (int64_t offset = begin * bytes; offset < end * bytes; offset += simd::kCacheLineBytes) {
      __builtin_prefetch(static_cast<const char*>(tensors.data[k]) + offset);
    }
  }
}

struct Chunk {
  int64_t position;  // elements before it, in the whole list
  int64_t begin;     // within its row
  int row;
};

template <class T, class Op>
void run_chunk(Isa isa, const Op& op, Rows<Op> rows, const Chunk& chunk, int64_t slot,
               const Reduction<Op>& reduction) {
  if constexpr (Op::kTerms > 0) reduction.partials[slot] = {};
  if (op.template skips<T>(chunk.row)) return;
  const auto& tensors = rows[chunk.row];
  const int64_t end = std::min(tensors.numel, chunk.begin + kChunkSize<Op, Cpu>);
  const bool prefetches = isa == Isa::kAvx512;
  const int64_t tile_size = prefetches && Op::kOperands > 2 ? kShortTile : kLongTile;
  CacheTile<Op, T> tile(tensors, chunk.row);
  for (int64_t first = chunk.begin; first < end; first += tile_size) {
    const int64_t size = std::min(tile_size, end - first);
    // Past the end of this tensor it goes on in the next, which no hardware would foresee.
    int64_t ahead = first + kPrefetchDistance;
    for (auto row = rows.begin() + chunk.row; row != rows.end() && ahead + size > 0; ++row) {
      if (prefetches || row != rows.begin() + chunk.row)
        prefetch<Op>(*row, std::max<int64_t>(ahead, 0), std::min(ahead + size, row->numel));
      ahead -= std::max<int64_t>(row->numel, simd::kCacheLineBytes);
    }
    tile.load(first, size);
    if constexpr (Op::kTerms > 0) {
      auto& partial = reduction.partials[slot];
      partial = CombineTerms<typename Op::Norm>{}(partial, op(tile));
    } else {
      op(tile);
    }
    tile.store();
  }
}

template <class Op>
void finish(const Reduction<Op>& reduction) {
  for (int job = reduction.first_job(); job < reduction.end_job(); ++job) {
    const Segment segment = reduction.segment(job);
    Terms<double, Op::kTerms> terms{};
    for (int64_t i = segment.begin; i < segment.end; ++i) {
      terms = CombineTerms<typename Op::Norm>{}(terms, reduction.partials[i]);
    }
    reduction.publish(job, terms);
  }
}

}  // namespace

template <class Op>
void apply(const Cpu& cpu, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction) {
  std::vector<Chunk> chunks;
  chunks.reserve(rows.size());
  int64_t elements = 0;
  for (int row = 0; row < std::ssize(rows); ++row) {
    const int64_t count = chunk_count<Op, Cpu>(rows[row].numel);
    if constexpr (Op::kTerms > 0) {
      reduction.segments[row] = {std::ssize(chunks), std::ssize(chunks) + count};
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t begin = i * kChunkSize<Op, Cpu>;
      chunks.push_back({elements + begin, begin, row});
    }
    elements += std::max<int64_t>(rows[row].numel, 1);
  }

  // A thread takes the chunks that start in its range.
  cpu.parallel_for(elements, kMinElementsPerThread, [&](int64_t begin, int64_t end) {
    auto chunk = std::ranges::lower_bound(chunks, begin, {}, &Chunk::position);
    for (; chunk != chunks.end() && chunk->position < end; ++chunk) {
      dispatch_math(rows[chunk->row].math_dtype(), [&]<class T>(Type<T>) {
        if constexpr (Op::kTakesFp64 || std::same_as<T, float>) {
          simd::run(cpu.isa, [&] {
            run_chunk<T>(cpu.isa, op, rows, *chunk, chunk - chunks.begin(), reduction);
          });
        }
      });
    }
  });
  if constexpr (Op::kTerms > 0) finish(reduction);
}

#define APEX_INSTANTIATE_OP(...)                                         \
  template void apply(const Cpu&, const __VA_ARGS__&, Rows<__VA_ARGS__>, \
                      const Reduction<__VA_ARGS__>&);
#define APEX_INLINE_TASK(Task)
APEX_INSTANCES(APEX_INSTANTIATE_OP, APEX_INLINE_TASK)

}  // namespace apex::multi_tensor
