// The CUDA traversal: a block for each chunk of each row.
#pragma once

#include <cstring>
#include <cub/block/block_reduce.cuh>

#include "core/launch.cuh"
#include "multi_tensor/tile.cuh"

namespace apex::multi_tensor {
namespace on_gpu {

// A row's path is the place of its dtypes among the op's fast types, or one of these.
inline constexpr uint8_t kDoublePath = 0xfe;
inline constexpr uint8_t kScalarPath = 0xff;

// Where results cannot depend on how a row is cut, a short first chunk aligns all the others, if
// the operands start equally far into their packs, as views of flat buffers do.
template <class Op>
inline constexpr bool kSkewsChunks = Op::kSinglePass && Op::kTerms == 0;

template <class Op, Signature kTypes>
bool fits(const Row<Op::kOperands>& row, int skew) {
  if (!has_types<Op, kTypes>(row)) return false;
  uintptr_t excess = 0;
  for (int k = 0; k < Op::kOperands; ++k) {
    const size_t bytes = size_of(dtype_of(kTypes, k));
    const uintptr_t start = reinterpret_cast<uintptr_t>(row.data[k]) - skew * bytes;
    if (!Op::has(kPerBlock, k)) excess |= start % (bytes * VectorAccess<Op, kTypes>::kLanes);
  }
  return excess == 0;
}

struct Route {
  uint8_t path = kScalarPath;
  uint8_t skew = 0;
};

template <class Op, Signature... kTypes>
Route choose_route(const Row<Op::kOperands>& row, Signatures<kTypes...>) {
  const int bytes = kSkewsChunks<Op> ? reinterpret_cast<uintptr_t>(row.data[0]) % kPackBytes : 0;
  const uint8_t skew = bytes == 0 ? 0 : bytes / size_of(row.dtype[0]);
  uint8_t path = 0;
  if (((fits<Op, kTypes>(row, skew) || (++path, false)) || ...)) return {path, skew};
  return {row.math_dtype() == DType::kFloat64 ? kDoublePath : kScalarPath};
}

// Most rows are fully aligned and have the dtypes of the one before, and so its route.
template <class Op>
class RouteChooser {
 public:
  Route operator()(const Row<Op::kOperands>& row) {
    uintptr_t addresses = 0;
    for (const void* data : row.data) addresses |= reinterpret_cast<uintptr_t>(data);
    if (addresses % kPackBytes != 0) return choose_route<Op>(row, typename Op::FastTypes{});
    if (std::exchange(dtypes_, row.dtypes()) != row.dtypes())
      route_ = choose_route<Op>(row, typename Op::FastTypes{});
    return route_;
  }

 private:
  Signature dtypes_{};
  Route route_;
};

template <class Op, Signature... kTypes, class Visit>
__device__ bool take_path(uint8_t path, Signatures<kTypes...>, Visit visit) {
  [[maybe_unused]] uint8_t candidate = 0;
  return ((path == candidate++ && (visit(VectorAccess<Op, kTypes>{}), true)) || ...);
}

// Calls body(tile) between the loads and the stores of this thread's part of the chunk.
template <class T, class Op, class Body>
__device__ void visit_chunk(const Op& op, const Entry<Op>& entry, int row, int chunk, bool is_last,
                            Body body) {
  constexpr int64_t kSize = kChunkSize<Op, Cuda>;
  const int skew = kSkewsChunks<Op> ? entry.skew : 0;
  const int lacking = chunk == 0 ? skew : 0;
  const int64_t begin = chunk * kSize - skew + lacking;
  const int size = (is_last ? entry.last_chunk_size : kSize) - lacking;
  const auto visit = [&]<class AccessType>(const AccessType& access) {
    ThreadTile<Op, T, AccessType> tile(entry, row, begin, access);
    tile.load();
    body(tile);
    tile.store();
  };
  // Single doubles already fill the memory pipes.
  if constexpr (std::same_as<T, float>) {
    if (size == kSize && take_path<Op>(entry.path, typename Op::FastTypes{}, visit)) return;
  }
  if constexpr (Op::kStrided) {
    visit(StridedAccess<Op>(op.strides, begin, size));
  } else {
    visit(ScalarAccess{size});
  }
}

// The result is valid in thread 0.
template <int kThreads, class Norm, class Value>
__device__ Value reduce_block(const Value& value) {
  using BlockReduce = cub::BlockReduce<Value, kThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  return BlockReduce(storage).Reduce(value, CombineTerms<Norm>{});
}

template <class Op, class T, size_t kBytes>
__global__ void __launch_bounds__(kBlockThreads, Op::kMinBlocks)
    apply_kernel(const __grid_constant__ Table<Op, kBytes> table) {
  const int block = Op::kBackwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int index = table.find_row(block);
  const Entry<Op>& entry = table.entries[index];
  const int chunk = block - entry.first_block;
  const int end_block = table.entries[index + 1].first_block;
  const bool is_last = block + 1 == end_block;
  const int row = table.first_row + index;
  const Op& op = table.op;
  await_prior_kernels();
  const bool skipped = op.template skips<T>(row);

  if constexpr (Op::kTerms == 0) {
    if (!skipped) visit_chunk<T>(op, entry, row, chunk, is_last, [&](auto& tile) { op(tile); });
  } else {
    Terms<T, Op::kTerms> terms{};
    if (!skipped) {
      visit_chunk<T>(op, entry, row, chunk, is_last, [&](auto& tile) { terms = op(tile); });
    }
    terms = reduce_block<kBlockThreads, typename Op::Norm>(terms);
    if (threadIdx.x != 0) return;
    const Reduction<Op>& reduction = table.reduction;
    const auto partial = CombineTerms<typename Op::Norm>{}(Terms<double, Op::kTerms>{}, terms);
    if (reduction.chunks == 1) {
      for (int job = reduction.first_job(); job < reduction.end_job(); ++job)
        reduction.publish(job, partial);
      return;
    }
    const int64_t slot = table.first_chunk + block;
    reduction.partials[slot] = partial;
    if (chunk == 0) reduction.segments[row] = {slot, table.first_chunk + end_block};
  }
}

inline constexpr int kFinishThreads = 512;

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
template <class T, class Op, size_t kBytes>
void launch_rows(const Cuda& cuda, Table<Op, kBytes>& table, Rows<Op> rows) {
  int64_t blocks = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    table.entries[i].first_block = static_cast<int>(blocks);
    if ((table.entries[i].path == kDoublePath) == std::same_as<T, double>)
      blocks += chunk_count<Op, Cuda>(table.entries[i].skew + rows[i].numel);
  }
  if (blocks == 0) return;
  table.entries[rows.size()].first_block = block_count(blocks);
  table.fill_buckets(rows.size());
  launch(cuda, apply_kernel<Op, T, kBytes>, {static_cast<unsigned>(blocks), kBlockThreads}, table);
  table.first_chunk += blocks;
}

struct Progress {
  int rows = 0;
  int64_t chunks = 0;
};

// Runs as many of the rows that are left as fit one table.
template <size_t kBytes, class Op>
Progress apply_some(const Cuda& cuda, const Op& op, Rows<Op> all, const Reduction<Op>& reduction,
                    Progress done) {
  Table<Op, kBytes> table;
  static_assert(sizeof(table) <= kBytes);
  table.op = op;
  table.reduction = reduction;
  table.first_chunk = done.chunks;
  table.first_row = done.rows;
  const Rows<Op> rows =
      all.subspan(done.rows, std::min<size_t>(table.kCapacity, all.size() - done.rows));
  bool has_doubles = false;
  RouteChooser<Op> route_of;
  for (Entry<Op>* entry = table.entries; const auto& row : rows) {
    for (int k = 0; k < Op::kOperands; ++k) {
      if (Op::has(kUpdate, k)) entry->data[entry->slot(k)] = row.data[k];
    }
    std::memcpy(entry->dtype, row.dtype, sizeof(row.dtype));
    const auto [path, skew] = route_of(row);
    entry->path = path;
    entry->skew = skew;
    entry->last_chunk_size = (skew + row.numel - 1) % kChunkSize<Op, Cuda> + 1;
    has_doubles |= path == kDoublePath;
    ++entry;
  }
  launch_rows<float>(cuda, table, rows);
  if constexpr (Op::kTakesFp64) {
    if (has_doubles) launch_rows<double>(cuda, table, rows);
  }
  return {done.rows + static_cast<int>(rows.size()), table.first_chunk};
}

}  // namespace on_gpu

template <class Op>
void apply(const Cuda& cuda, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction) {
  using namespace on_gpu;
  constexpr int kFew = Table<Op, kSmallLaunchBytes>::kCapacity;
  constexpr size_t kLargest = Op::kMaxRows > kFew ? kLargeLaunchBytes : kSmallLaunchBytes;
  for (Progress done; done.rows < std::ssize(rows);) {
    done = std::ssize(rows) - done.rows > kFew
               ? apply_some<kLargest>(cuda, op, rows, reduction, done)
               : apply_some<kSmallLaunchBytes>(cuda, op, rows, reduction, done);
  }
  if constexpr (Op::kTerms > 0) {
    const unsigned jobs = reduction.end_job() - reduction.first_job();
    if (jobs > 0 && reduction.chunks != 1)
      launch(cuda, finish_kernel<Op>, {jobs, kFinishThreads}, reduction);
  }
}

template <class Task>
void run_each(const Cuda& cuda, const Task& task, int count) {
  launch(cuda, on_gpu::task_kernel<Task>, {static_cast<unsigned>(count), 1}, task);
}

}  // namespace apex::multi_tensor
