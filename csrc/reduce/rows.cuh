// The CUDA traversal of rows.h. Slices leave their states in memory, and a second kernel combines
// them in a fixed order, so reruns are bitwise equal.
#pragma once

#include <algorithm>

#include "reduce/short_rows.cuh"

namespace apex::reduce {

// Where each slice's state goes: straight to the op, if it is the row's only one.
template <class Op>
struct Results {
  using State = typename Op::State;

  Results(const Cuda& cuda, const Op& op, int64_t rows, int slices)
      : op(op),
        rows(rows),
        slices(slices),
        partials(slices > 1 ? cuda.scratch.allocate<State>(rows * slices) : nullptr) {}

  __device__ void put(int64_t row, int slice, const State& state) const {
    if (slices == 1) return op.finish(row, state);
    partials[slice * rows + row] = state;
  }

  [[nodiscard]] __host__ __device__ Split finishing_split() const {
    return {slices > kBatch * kWarpSize ? kBlockShift : slices > kWarpSize / 2 ? kWarpShift : 2};
  }

  Op op;
  int64_t rows;
  int slices;
  State* partials;  // [slices][rows], so that a block which has many rows writes whole sectors
};

template <class Op>
__global__ void __launch_bounds__(kBlockThreads)
    finish_kernel(const __grid_constant__ Results<Op> results) {
  const Split split = results.finishing_split();
  const Place place(split, blockIdx.x);
  const Op& op = results.op;
  await_prior_kernels();
  typename Op::State state;
  const int slices = place.row < results.rows ? results.slices : 0;
#pragma unroll kBatch
  for (int i = place.member; i < slices; i += split.team_size()) {
    state = op(state, results.partials[i * results.rows + place.row]);
  }
  state = reduce_team(op, state, split.team_shift);
  if (place.member == 0 && place.row < results.rows) op.finish(place.row, state);
}

template <class Op>
void finish(const Cuda& cuda, const Results<Op>& results) {
  if (results.slices == 1) return;
  launch(cuda, finish_kernel<Op>, results.finishing_split().grid(results.rows), results);
}

template <class Op>
struct RowArguments {
  Results<Op> results;
  Rows rows;
  Split split;
};

template <class S, class Op>
__global__ void __launch_bounds__(kBlockThreads)
    row_kernel(const __grid_constant__ RowArguments<Op> arguments) {
  const auto& [results, rows, split] = arguments;
  const Op& op = results.op;
  const Place place(split, blockIdx.x);
  const S* row = rows.template start<S>(place.row);
  const Slice<S> slice(split, row, rows.length, place.slice);
  const auto* packs = reinterpret_cast<const uint4*>(row + slice.column(0));
  const int team = split.team_size();
  await_prior_kernels();

  typename Op::State state;
  if (place.row < rows.count && !op.skips(place.row)) {
    for (int first = place.member; slice.reaches(first); first += kBatch * team) {
      uint4 bits[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (slice.touches(first + k * team)) bits[k] = packs[first + k * team];
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int pack = first + k * team;
        if (!slice.touches(pack)) continue;
        op.add(state, PackRun<S>{bits[k], slice.column(pack), slice.lanes(pack)});
      }
    }
  }
  state = reduce_team(op, state, split.team_shift);
  if (place.member == 0 && place.row < rows.count) results.put(place.row, place.slice, state);
}

// Enough to fill an H100 twice.
inline constexpr int64_t kWantedBlocks = 2048;

inline Split reducing_split(const Rows& rows) {
  Split split = Split::fitting(rows);
  // A warp or less needs no barrier, and pays for its reduction once in several batches. These are
  // the packs in a row from which a team of twice the size was faster, on an H200.
  constexpr int64_t kDoublings[] = {0, 30, 84, 224, 600};
  constexpr int64_t kMaxWarpPacks = 4096;
  const int fewer = std::min<int>(
      split.team_shift, std::ranges::upper_bound(kDoublings, split.packs(rows)) - kDoublings);
  if (rows.count << fewer >= kWantedBlocks * kBlockThreads && split.packs(rows) <= kMaxWarpPacks) {
    split.team_shift = fewer;
  } else if (split.team_shift > kWarpShift) {
    // A block's reduction weighs beside a row of few packs, and most of all in fp64.
    const int64_t most_packs = rows.dtype == DType::kFloat64 ? kMaxWarpPacks : kMaxWarpPacks / 4;
    const bool warps_suffice = split.packs(rows) <= std::min(2 * rows.count / 3, most_packs);
    split.team_shift = warps_suffice ? kWarpShift : kBlockShift;
  }
  split.cut(rows,
            split.team_shift == kBlockShift ? std::max<int64_t>(kWantedBlocks / rows.count, 1) : 1);
  return split;
}

template <class S, class Op>
void reduce_long_rows(const Cuda& cuda, const Op& op, const Rows& rows) {
  if (rows.count == 0) return;
  const Split split = reducing_split(rows);
  const Results<Op> results(cuda, op, rows.count, split.slices);
  launch(cuda, row_kernel<S, Op>, split.grid(rows.count), {results, rows, split});
  finish(cuda, results);
}

}  // namespace apex::reduce
