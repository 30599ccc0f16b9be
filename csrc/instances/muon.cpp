#include "optim/muon.h"

#include "multi_tensor/instantiate.h"

namespace apex::multi_tensor {

APEX_PREPARE(optim::Muon);
APEX_OP(optim::MuonMomentum);
APEX_OP(optim::MuonNormalize);
APEX_OP(optim::MuonWeights);

}  // namespace apex::multi_tensor
