// The rows of one launch, as its kernel argument: nothing is uploaded, nothing can go stale, and a
// CUDA graph keeps its own copy. A launch costs the host by the byte, so the table is compact.
#pragma once

#include <bit>

#include "multi_tensor/apply.h"

namespace apex::multi_tensor {

template <class Op>
struct Entry {
  // An operand's place in `data`, which has no unused operands and no pointer twice.
  APEX_HD static constexpr int slot(int operand) {
    return Op::count(kUpdate, operand) - Op::count(kPerBlock, operand);
  }

  static_assert(kChunkSize<Op, Cuda> < 1 << 13);

  void* data[slot(Op::kOperands) + Op::any_has(kPerBlock)];
  int first_block;  // a prefix sum; rows of the other maths type have no blocks
  uint16_t last_chunk_size : 13;
  uint16_t skew : 3;  // elements that the first chunk lacks
  uint8_t path;
  DType dtype[Op::kOperands];
};

template <class Op, size_t kBytes>
struct Table {
  static constexpr int kBuckets =
      std::min<int>(kBytes == kSmallLaunchBytes ? 128 : 512, Op::kMaxRows);
  static constexpr int kCapacity = std::min<int>(
      Op::kMaxRows,
      (kBytes - sizeof(Op) - sizeof(Reduction<Op>) - 2 * kBuckets - 40) / sizeof(Entry<Op>) - 1);

  Op op;
  Reduction<Op> reduction;
  int64_t first_chunk;  // of this launch, among those of the whole list
  int first_row;
  int bucket_shift;
  uint16_t bucket_rows[kBuckets + 1];  // the row of every (1 << bucket_shift)-th block
  Entry<Op> entries[kCapacity + 1];    // the one after the last row has just its first_block

  // Narrows each block's search to a row or two. It runs before the block's first load.
  void fill_buckets(int rows) {
    const int last_block = entries[rows].first_block - 1;
    bucket_shift = std::bit_width(static_cast<unsigned>(last_block) / kBuckets);
    int row = 0;
    for (int64_t bucket = 0; bucket <= (last_block >> bucket_shift) + 1; ++bucket) {
      while (row + 1 < rows && entries[row + 1].first_block <= bucket << bucket_shift) ++row;
      bucket_rows[bucket] = row;
    }
  }

  __device__ int find_row(int block) const {
    int low = bucket_rows[block >> bucket_shift];
    for (int high = bucket_rows[(block >> bucket_shift) + 1] + 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (entries[middle].first_block <= block ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace apex::multi_tensor
