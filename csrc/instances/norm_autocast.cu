#include "norm/backward.cuh"

namespace apex::norm {

template void run_backward<float, BFloat16>(const Cuda&, const Gpu&, const Backward&);
template void run_backward<float, Half>(const Cuda&, const Gpu&, const Backward&);

}  // namespace apex::norm
