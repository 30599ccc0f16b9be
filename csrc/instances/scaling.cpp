#include "multi_tensor/instantiate.h"
#include "multi_tensor/ops.h"
#include "optim/adam.h"
#include "optim/loss_scale.h"
#include "optim/step.h"

namespace apex::multi_tensor {

APEX_OP(Scale);
APEX_OP(Axpby);
APEX_OP(Clip);
APEX_OP(Measure<L2Norm>);
APEX_OP(Measure<MaxNorm>);
APEX_OP(optim::UnscalingUpdate<optim::Adam>);
APEX_TASK(optim::UpdateLossScale);

}  // namespace apex::multi_tensor
