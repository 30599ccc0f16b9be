#include "multi_tensor/instantiate.h"
#include "optim/adagrad.h"
#include "optim/adam.h"
#include "optim/novograd.h"
#include "optim/sgd.h"
#include "optim/step.h"

namespace apex::multi_tensor {

APEX_PREPARE(optim::Adagrad);
APEX_OP(optim::PlainUpdate<optim::Adagrad>);
APEX_PREPARE(optim::Adam);
APEX_OP(optim::PlainUpdate<optim::Adam>);
APEX_PREPARE(optim::NovoGrad);
APEX_OP(optim::PlainUpdate<optim::NovoGrad>);
APEX_PREPARE(optim::Sgd);
APEX_OP(optim::PlainUpdate<optim::Sgd>);

}  // namespace apex::multi_tensor
