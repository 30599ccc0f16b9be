#include "norm/cuda.h"

namespace apex::norm {

void run(const Cuda& cuda, const Forward& problem) {
  const DType dtype = problem.x.dtype;
  const bool uniform =
      problem.y.dtype == dtype && (!problem.residual || problem.residual.dtype == dtype);
  dispatch_number(uniform ? dtype : DType::kFloat32,
                  [&]<class X>(Type<X>) { run_forward<X>(cuda, problem); });
}

void run(const Cuda& cuda, const Backward& problem) {
  dispatch(problem.input_dtype, [&]<class X>(Type<X>) {
    dispatch(problem.dy.dtype, [&]<class Y>(Type<Y>) {
      if constexpr (has_backward(kDTypeOf<X>, kDTypeOf<Y>)) run_backward<X, Y>(cuda, problem);
    });
  });
}

}  // namespace apex::norm
