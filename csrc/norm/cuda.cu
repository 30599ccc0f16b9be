#include "core/launch.cuh"
#include "norm/cuda.h"

namespace apex::norm {
namespace {

Gpu current_gpu() {
  return {.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .has_clusters = runs_hopper_code()};
}

}  // namespace

void run(const Cuda& cuda, const Forward& problem) {
  const DType dtype = problem.x.dtype;
  const bool uniform =
      problem.y.dtype == dtype && (!problem.residual || problem.residual.dtype == dtype);
  const DType widest = uniform ? dtype : DType::kFloat32;
  const Gpu gpu = current_gpu();
  if (run_in_tiles(cuda, gpu, problem, widest)) return;
  dispatch_number(widest, [&]<class X>(Type<X>) { run_forward<X>(cuda, gpu, problem); });
}

void run(const Cuda& cuda, const Backward& problem) {
  const Gpu gpu = current_gpu();
  if (run_in_tiles(cuda, gpu, problem)) return;
  dispatch(problem.input_dtype, [&]<class X>(Type<X>) {
    dispatch(problem.dy.dtype, [&]<class Y>(Type<Y>) {
      if constexpr (has_backward(kDTypeOf<X>, kDTypeOf<Y>)) run_backward<X, Y>(cuda, gpu, problem);
    });
  });
}

}  // namespace apex::norm
