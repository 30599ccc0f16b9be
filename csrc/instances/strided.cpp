#include "multi_tensor/strided.h"

#include "loss/smooth_l1.h"
#include "multi_tensor/instantiate.h"
#include "multi_tensor/ops.h"
#include "reduce/dot.h"

namespace apex::multi_tensor {

APEX_OP(Strided<reduce::Dot>);
APEX_OP(Strided<Scale>);
APEX_OP(Strided<loss::SmoothL1Total>);
APEX_OP(Strided<loss::SmoothL1Each>);
APEX_OP(Strided<loss::SmoothL1Gradient>);

}  // namespace apex::multi_tensor
