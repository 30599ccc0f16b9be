#include "multi_tensor/instantiate.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "optim/step.h"

namespace apex::multi_tensor {

APEX_OP(optim::BFloat16Update<optim::Adam, kUnused>);
APEX_OP(optim::BFloat16Update<optim::Adam, kUpdate>);
APEX_OP(optim::BFloat16Update<optim::Sgd, kUpdate>);

}  // namespace apex::multi_tensor
