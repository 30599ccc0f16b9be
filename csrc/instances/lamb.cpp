#include "optim/lamb.h"

#include "multi_tensor/instantiate.h"

namespace apex::multi_tensor {

APEX_PREPARE(optim::Lamb);
APEX_OP(optim::LambMoments);
APEX_OP(optim::LambWeights);

}  // namespace apex::multi_tensor
