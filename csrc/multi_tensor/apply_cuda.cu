// The CUDA traversal. The table of rows is a kernel argument: nothing is uploaded, nothing can go
// stale, and a CUDA graph keeps its own copy.
#include <bit>
#include <cub/block/block_reduce.cuh>

#include "core/launch.cuh"
#include "multi_tensor/instances.h"
#include "multi_tensor/tile.cuh"

namespace apex::multi_tensor {
namespace {

template <class Op>
struct Table {
  using RowType = Row<Op::kOperands>;
  static constexpr int kBuckets = std::min(512, Op::kMaxRows);
  static constexpr int kCapacity = std::min<int>(
      Op::kMaxRows, (kMaxArgumentBytes - sizeof(Op) - sizeof(Reduction<Op>) - 2 * kBuckets - 64) /
                        (sizeof(RowType) + sizeof(int) + sizeof(uint8_t)));

  Op op;
  Reduction<Op> reduction;
  int64_t first_chunk;  // of this launch, among those of the whole list
  int first_row;
  int size;
  int first_block[kCapacity + 1];  // a prefix sum; rows of the other maths type have no blocks
  int bucket_shift;
  uint16_t bucket_rows[kBuckets + 1];  // the row of every (1 << bucket_shift)-th block
  uint8_t paths[kCapacity];
  RowType rows[kCapacity];

  // Narrows each block's search to a row or two. It runs before the block's first load.
  void fill_buckets() {
    const int last_block = first_block[size] - 1;
    bucket_shift = std::bit_width(static_cast<unsigned>(last_block) / kBuckets);
    int row = 0;
    for (int64_t bucket = 0; bucket <= (last_block >> bucket_shift) + 1; ++bucket) {
      while (row + 1 < size && first_block[row + 1] <= bucket << bucket_shift) ++row;
      bucket_rows[bucket] = row;
    }
  }

  __device__ int find_row(int block) const {
    int low = bucket_rows[block >> bucket_shift];
    for (int high = bucket_rows[(block >> bucket_shift) + 1] + 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= block ? low : high) = middle;
    }
    return low;
  }
};

constexpr uint8_t kScalarPath = 0xff;

template <class Op, Signature kTypes>
bool fits(const Row<Op::kOperands>& row) {
  for (int k = 0; k < Op::kOperands; ++k) {
    if (Op::has(kOptional, k) && row.dtype[k] == DType::kAbsent) continue;
    if (Op::has(kPerBlock, k)) continue;
    const size_t alignment = size_of(dtype_of(kTypes, k)) * VectorAccess<Op, kTypes>::kLanes;
    if (row.dtype[k] != dtype_of(kTypes, k)) return false;
    if (reinterpret_cast<uintptr_t>(row.data[k]) % alignment != 0) return false;
  }
  return true;
}

// The first of the op's fast types that the row fits.
template <class Op, Signature... kTypes>
uint8_t choose_path(const Row<Op::kOperands>& row, Signatures<kTypes...>) {
  [[maybe_unused]] uint8_t path = 0;
  return ((fits<Op, kTypes>(row) || (++path, false)) || ...) ? path : kScalarPath;
}

template <class Op, Signature... kTypes, class Visit>
__device__ bool take_path(uint8_t path, Signatures<kTypes...>, Visit visit) {
  [[maybe_unused]] uint8_t candidate = 0;
  return ((path == candidate++ && (visit(VectorAccess<Op, kTypes>{}), true)) || ...);
}

// Calls body(tile) between the loads and the stores of this thread's part of the chunk.
template <class T, class Op, class Body>
__device__ void visit_chunk(const Table<Op>& table, int entry, int chunk, Body body) {
  constexpr int64_t kSize = kChunkSize<Op, Cuda>;
  const auto& tensors = table.rows[entry];
  const int64_t begin = chunk * kSize;
  const auto size = static_cast<int>(min(tensors.numel - begin, kSize));
  const auto visit = [&]<class AccessType>(AccessType access) {
    ThreadTile<Op, T, AccessType> tile(tensors, table.first_row + entry, begin, access);
    tile.load();
    body(tile);
    tile.store();
  };
  // Single doubles already fill the memory pipes.
  if constexpr (std::same_as<T, float>) {
    if (size == kSize && take_path<Op>(table.paths[entry], typename Op::FastTypes{}, visit)) return;
  }
  visit(ScalarAccess{size});
}

// The result is valid in thread 0.
template <int kThreads, class Norm, class Value>
__device__ Value reduce_block(const Value& value) {
  using BlockReduce = cub::BlockReduce<Value, kThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  return BlockReduce(storage).Reduce(value, CombineTerms<Norm>{});
}

template <class Op, class T>
__global__ void __launch_bounds__(kBlockThreads, Op::kMinBlocks)
    apply_kernel(const __grid_constant__ Table<Op> table) {
  const int block = Op::kBackwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int entry = table.find_row(block);
  const int chunk = block - table.first_block[entry];
  const int row = table.first_row + entry;
  const Op& op = table.op;
  await_prior_kernels();
  const bool skipped = op.template skips<T>(row);

  if constexpr (Op::kTerms == 0) {
    if (!skipped) visit_chunk<T>(table, entry, chunk, [&](auto& tile) { op(tile); });
  } else {
    Terms<T, Op::kTerms> terms{};
    if (!skipped) {
      visit_chunk<T>(table, entry, chunk, [&](auto& tile) { terms = op(tile); });
    }
    terms = reduce_block<kBlockThreads, typename Op::Norm>(terms);
    if (threadIdx.x != 0) return;
    const int64_t slot = table.first_chunk + block;
    for (int k = 0; k < Op::kTerms; ++k) table.reduction.partials[slot].values[k] = terms.values[k];
    if (chunk == 0) {
      table.reduction.segments[row] = {slot, table.first_chunk + table.first_block[entry + 1]};
    }
  }
}

constexpr int kFinishThreads = 512;

template <class Op>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Reduction<Op> reduction) {
  await_prior_kernels();
  const int job = reduction.first_job() + blockIdx.x;
  const Segment segment = reduction.segment(job);
  Terms<double, Op::kTerms> terms{};
#pragma unroll 8
  for (int64_t i = segment.begin + threadIdx.x; i < segment.end; i += kFinishThreads) {
    terms = CombineTerms<typename Op::Norm>{}(terms, reduction.partials[i]);
  }
  terms = reduce_block<kFinishThreads, typename Op::Norm>(terms);
  if (threadIdx.x == 0) reduction.publish(job, terms);
}

// A block per item: a warp's reads of different kernel arguments would take turns.
template <class Task>
__global__ void task_kernel(const __grid_constant__ Task task) {
  await_prior_kernels();
  task(blockIdx.x);
}

// Launches on those of the table's rows that compute in T.
template <class T, class Op>
void launch_rows(const Cuda& cuda, Table<Op>& table) {
  int64_t blocks = 0;
  for (int i = 0; i < table.size; ++i) {
    table.first_block[i] = static_cast<int>(blocks);
    const auto& row = table.rows[i];
    if (row.math_dtype() == kDTypeOf<T>) blocks += chunk_count<Op, Cuda>(row.numel);
  }
  if (blocks == 0) return;
  table.first_block[table.size] = block_count(blocks);
  table.fill_buckets();
  launch(cuda, apply_kernel<Op, T>, {static_cast<unsigned>(blocks), kBlockThreads}, table);
  table.first_chunk += blocks;
}

}  // namespace

template <class Op>
void apply(const Cuda& cuda, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction) {
  Table<Op> table;
  table.op = op;
  table.reduction = reduction;
  table.first_chunk = 0;
  for (table.first_row = 0; table.first_row < std::ssize(rows); table.first_row += table.size) {
    table.size = std::min<int64_t>(Table<Op>::kCapacity, std::ssize(rows) - table.first_row);
    for (int i = 0; i < table.size; ++i) {
      table.rows[i] = rows[table.first_row + i];
      table.paths[i] = choose_path<Op>(table.rows[i], typename Op::FastTypes{});
    }
    launch_rows<float>(cuda, table);
    if constexpr (Op::kTakesFp64) launch_rows<double>(cuda, table);
  }
  if constexpr (Op::kTerms > 0) {
    const unsigned jobs = reduction.end_job() - reduction.first_job();
    if (jobs > 0) launch(cuda, finish_kernel<Op>, {jobs, kFinishThreads}, reduction);
  }
}

template <class Task>
void run_each(const Cuda& cuda, const Task& task, int count) {
  launch(cuda, task_kernel<Task>, {static_cast<unsigned>(count), 1}, task);
}

#define APEX_INSTANTIATE_OP(...)                                          \
  template void apply(const Cuda&, const __VA_ARGS__&, Rows<__VA_ARGS__>, \
                      const Reduction<__VA_ARGS__>&);
#define APEX_INSTANTIATE_TASK(Task) template void run_each(const Cuda&, const Task&, int);
APEX_INSTANCES(APEX_INSTANTIATE_OP, APEX_INSTANTIATE_TASK)

}  // namespace apex::multi_tensor
