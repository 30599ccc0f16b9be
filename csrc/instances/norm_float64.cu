#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace apex::norm {

template void run_forward<double>(const Cuda&, const Gpu&, const Forward&);
template void run_backward<double, double>(const Cuda&, const Gpu&, const Backward&);

}  // namespace apex::norm
