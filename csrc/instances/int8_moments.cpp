#include "multi_tensor/instantiate.h"
#include "optim/adam.h"
#include "optim/step.h"

namespace apex::multi_tensor {

APEX_OP(optim::Int8Update<optim::Adam, kUnused>);
APEX_OP(optim::Int8Update<optim::Adam, kUpdate>);
APEX_OP(optim::DecodeMoments);
APEX_OP(optim::EncodeMoments);

}  // namespace apex::multi_tensor
