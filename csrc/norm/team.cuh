// Sums over a row: among a block's threads, and among the blocks that hold its slices.
#pragma once

#include <cuda/ptx>

#include "core/lanes.cuh"
#include "norm/layout.h"
#include "norm/row_sums.h"

namespace apex::norm {

// Slices that no cluster can hold take two launches, and leave their sums in memory in between.
enum class Phase : uint8_t { kWhole, kPublish, kCollect };

struct Exchange {
  Phase phase;
  void* mailbox;  // [rows][slices] pairs
};

template <class T>
class Team {
 public:
  __device__ Team(const Layout& layout, const Exchange& exchange, int slice,
                  bool may_be_sliced = true)
      : layout_(layout),
        exchange_(exchange),
        slice_(slice),
        clustered_(may_be_sliced && layout.clustered),
        own_slot_((threadIdx.y * blockDim.x + threadIdx.x) / kWarpSize),
        source_slot_(threadIdx.y * warps() + lane_among(warps())) {
#if __CUDA_ARCH__ >= 900
    if (!clustered_) return;
    // At fixed addresses: racecheck takes a computed one as written by the idle threads too.
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : shared().arrived) cuda::ptx::mbarrier_init(&barrier, 1);
    }
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
#endif
  }

  // Call once, after starting the first loads, which hide the wait.
  __device__ void join() const {
#if __CUDA_ARCH__ >= 900
    if (clustered_) cuda::ptx::barrier_cluster_wait();
#endif
  }

  // The sum of a T or a Pair<T> over the team's threads in this block.
  template <class Value>
  __device__ Value sum(Value value) {
    value = reduce_lanes(blockDim.x, value);
    if (blockDim.x <= kWarpSize) return value;

    // Two buffers in turn: a warp that runs ahead stops at the next barrier before it reuses one.
    own_slot_ ^= kMaxWarps;
    source_slot_ ^= kMaxWarps;
    if (threadIdx.x % kWarpSize == 0) reinterpret_cast<Value&>(shared().warps[own_slot_]) = value;
    __syncthreads();
    const bool has_source = lane_among(warps()) < warps();
    return reduce_lanes(
        warps(), has_source ? reinterpret_cast<Value&>(shared().warps[source_slot_]) : Value{});
  }

  // Offers this slice's sums to the row's other slices. False if this launch is done with the row.
  __device__ bool share(int64_t row, const Pair<T>& sums) {
    if (exchange_.phase == Phase::kWhole) {
      share_in_cluster(sums);
    } else if (exchange_.phase == Phase::kPublish && threadIdx.x == 0) {
      mailbox(row)[slice_] = sums;
    }
    return exchange_.phase != Phase::kPublish;
  }

  __device__ Pair<T> shared_by(int64_t row, int slice) const {
    return exchange_.phase == Phase::kWhole ? shared().slices[rows_shared_ % 2][slice]
                                            : mailbox(row)[slice];
  }

  // The sum of term(slice, what it shared) over the row's slices.
  template <class Term>
  __device__ auto sum_slices(int64_t row, Term term) {
    decltype(term(0, Pair<T>{})) total{};
    if (exchange_.phase == Phase::kWhole) {
      const int source = lane_among(layout_.slices);
      if (source < layout_.slices) total = term(source, shared_by(row, source));
      return reduce_lanes(layout_.slices, total);
    }
    for (int source = threadIdx.x; source < layout_.slices; source += blockDim.x) {
      total = total + term(source, shared_by(row, source));
    }
    return sum(total);
  }

 private:
  static constexpr int kMaxWarps = kMaxBlockThreads / kWarpSize;

  __device__ static int warps() { return blockDim.x / kWarpSize; }
  // This thread's place in its run of bit_ceil(count) lanes.
  __device__ static int lane_among(int count) {
    return threadIdx.x & ((1U << (32 - __clz(max(count, 1) - 1))) - 1);
  }

  struct Shared {
    Pair<T> warps[2 * kMaxWarps];
    Pair<T> slices[2][kMaxClusterSize];
    uint64_t arrived[2];
  };

  __device__ static Shared& shared() {
    __shared__ Shared instance;
    return instance;
  }

  __device__ Pair<T>* mailbox(int64_t row) const {
    return static_cast<Pair<T>*>(exchange_.mailbox) + row * layout_.slices;
  }

  // A cluster barrier would wait for the last row's stores to drain; asynchronous stores that
  // complete on the receiver's mbarrier do not. Two buffers suffice: a block sends row n + 2 only
  // after every block has sent n + 1, which each does after a sum(), when all have read row n.
  __device__ void share_in_cluster([[maybe_unused]] const Pair<T>& sums) {
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    const uint32_t parity = rows_shared_ / 2 % 2;
    const int turn = ++rows_shared_ % 2;
    uint64_t* arrived = &shared().arrived[turn];
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_relaxed, ptx::scope_cluster, ptx::space_shared,
                                     arrived, layout_.slices * sizeof(sums));
    }
    if (threadIdx.x < layout_.slices) {
      const T message[2] = {sums.first, sums.second};
      void* slot = __cluster_map_shared_rank(&shared().slices[turn][slice_], threadIdx.x);
      void* barrier = __cluster_map_shared_rank(arrived, threadIdx.x);
      ptx::st_async(static_cast<T*>(slot), message, static_cast<uint64_t*>(barrier));
    }
    while (!ptx::mbarrier_try_wait_parity(arrived, parity)) {
    }
#endif
  }

  const Layout& layout_;
  const Exchange& exchange_;
  const int slice_;
  const bool clustered_;
  int own_slot_;
  int source_slot_;
  uint32_t rows_shared_ = 0;
};

}  // namespace apex::norm
