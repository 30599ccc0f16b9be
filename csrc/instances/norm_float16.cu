#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace apex::norm {

template void run_forward<Half>(const Cuda&, const Forward&);
template void run_backward<Half, Half>(const Cuda&, const Backward&);

}  // namespace apex::norm
