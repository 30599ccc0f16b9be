#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace apex::norm {

template void run_forward<float>(const Cuda&, const Gpu&, const Forward&);
template void run_backward<float, float>(const Cuda&, const Gpu&, const Backward&);

}  // namespace apex::norm
