// The CPU traversal: one work list across all tensors, split evenly by elements.
#pragma once

#include <vector>

#include "multi_tensor/cpu_tiles.h"

namespace apex::multi_tensor {
namespace on_cpu {

// With AVX-512 memory is the limit, and short tiles with a prefetch keep many operands' streams
// going side by side: 15-35% faster on two Zen 5 cores. With less, arithmetic is the limit, and the
// overhead of both costs 40% on two Zen 3 cores.
inline constexpr int64_t kShortTile = 128;
inline constexpr int64_t kPrefetchDistance = 256;
inline constexpr int64_t kMinElementsPerThread = 32768;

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
  const bool prefetches = isa == Isa::kAvx512 && !Op::kStrided;
  const int64_t tile_size = prefetches && Op::kOperands > 2 ? kShortTile : kLongTile;
  with_tile<T>(isa, op, tensors, chunk.row, typename Op::FastTypes{}, [&](auto& tile) {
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
  });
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

}  // namespace on_cpu

template <class Op>
void apply(const Cpu& cpu, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction) {
  using namespace on_cpu;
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

}  // namespace apex::multi_tensor
