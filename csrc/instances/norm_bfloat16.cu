#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace apex::norm {

template void run_forward<BFloat16>(const Cuda&, const Gpu&, const Forward&);
template void run_backward<BFloat16, BFloat16>(const Cuda&, const Gpu&, const Backward&);

}  // namespace apex::norm
