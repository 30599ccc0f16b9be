#include "core/launch.cuh"
#include "core/pack.cuh"
#include "optim/symmetric.h"

namespace apex::optim {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = kPackBytes / sizeof(Half);
constexpr int kPacksPerRow = kSymmetricTile / kLanes;
constexpr int kRowsAtOnce = kThreads / kPacksPerRow;
constexpr int kPacks = kSymmetricTile / kRowsAtOnce;

__global__ void __launch_bounds__(kThreads)
    symmetrize_kernel(const __grid_constant__ Symmetrize problem) {
  const Symmetrize::Job job = problem.job(blockIdx.x);
  const int column = threadIdx.x % kPacksPerRow * kLanes;
  const auto row_of = [](int k) {
    return static_cast<int>(threadIdx.x) / kPacksPerRow + k * kRowsAtOnce;
  };
  const auto offset_of = [&](int k) { return row_of(k) * job.pitch + column; };
  auto* const matrices = static_cast<Half*>(problem.matrices);
  await_prior_kernels();
  if (!job.works) return;

  float values[kPacks][kLanes];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) load_pack<kLanes>(matrices + job.own + offset_of(k), values[k]);
  if (const auto* base = static_cast<const Half*>(problem.base)) {
    float linear[kPacks][kLanes];
#pragma unroll
    for (int k = 0; k < kPacks; ++k) load_pack<kLanes>(base + job.own + offset_of(k), linear[k]);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        values[k][i] = problem.polynomial(values[k][i], linear[k][i],
                                          job.on_diagonal && row_of(k) == column + i);
      }
      store_pack<kLanes>(matrices + job.own + offset_of(k), values[k]);
    }
  }
  if (job.on_diagonal) return;

  __shared__ float tile[kSymmetricTile][kSymmetricTile + 1];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) tile[row_of(k)][column + i] = values[k][i];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[k][i] = tile[column + i][row_of(k)];
    store_pack<kLanes>(matrices + job.mirrored + offset_of(k), values[k]);
  }
}

}  // namespace

void run(const Cuda& cuda, const Symmetrize& problem) {
  launch(cuda, symmetrize_kernel, {block_count(problem.jobs()), kThreads}, problem);
}

}  // namespace apex::optim
