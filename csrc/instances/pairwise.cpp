#include "loss/smooth_l1.h"
#include "multi_tensor/instantiate.h"
#include "reduce/dot.h"

namespace apex::multi_tensor {

APEX_OP(reduce::Dot);
APEX_OP(loss::SmoothL1Total);
APEX_OP(loss::SmoothL1Each);
APEX_OP(loss::SmoothL1Gradient);

}  // namespace apex::multi_tensor
