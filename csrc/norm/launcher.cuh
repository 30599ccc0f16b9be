// The host side that the forward and backward kernels share.
#pragma once

#include "norm/norm.h"
#include "norm/team.cuh"

namespace apex::norm {

template <class P>
struct Arguments {
  P problem;
  Layout layout;
  Exchange exchange;
  void* partials;  // backward only
  double inverse_width;
  float inverse_width_fp32;

  template <class T>
  __device__ T per_column() const {
    if constexpr (std::same_as<T, float>) {
      return inverse_width_fp32;
    } else {
      return inverse_width;
    }
  }
};

template <class P>
using Kernel = void (*)(Arguments<P>);

template <class P>
class Launcher {
 public:
  Launcher(const Cuda& cuda, const Gpu& gpu, Kernel<P> kernel, const Layout& chosen)
      : layout(chosen), cuda_(cuda), kernel_(kernel) {
    if (layout.shared_bytes > kDefaultSharedBytes - kStaticSharedBytes) {
      // Always the same limit, so that threads which launch at the same time cannot undercut it.
      set(cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes - kStaticSharedBytes);
    }
    if (layout.clustered && layout.slices > kPortableClusterSize) {
      set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
      layout.clustered = resident_clusters() > 0;
    }
  }

  // A cluster cannot straddle two groups of multiprocessors, whose sizes only the driver knows.
  int resident_clusters() const {
    int count = 0;
    check(
        cudaOccupancyMaxActiveClusters(&count, kernel_, LaunchConfig(grid(), cuda_.stream).get()));
    return count;
  }

  void run(const P& problem, void* partials = nullptr) const {
    const double inverse = 1.0 / problem.width;
    const auto run_phase = [&](const Exchange& exchange) {
      launch(cuda_, kernel_, grid(),
             {problem, layout, exchange, partials, inverse, static_cast<float>(inverse)});
    };
    if (layout.slices == 1 || layout.clustered) return run_phase({Phase::kWhole});
    void* mailbox = cuda_.scratch.allocate<Pair<double>>(problem.rows * layout.slices);
    run_phase({Phase::kPublish, mailbox});
    run_phase({Phase::kCollect, mailbox});
  }

  Layout layout;
  bool overlaps = true;  // see Grid

 private:
  static constexpr int kDefaultSharedBytes = 48 * 1024;

  void set(cudaFuncAttribute attribute, int value) const {
    check(cudaFuncSetAttribute(kernel_, attribute, value));
  }

  Grid grid() const {
    return {static_cast<unsigned>(layout.row_blocks * layout.slices),
            dim3(layout.team_threads, layout.teams_per_block),
            static_cast<size_t>(layout.shared_bytes),
            static_cast<unsigned>(layout.clustered ? layout.slices : 1), overlaps};
  }

  const Cuda& cuda_;
  const Kernel<P> kernel_;
};

}  // namespace apex::norm
