// Everything that the two traversals are compiled for.
#pragma once

#include "multi_tensor/ops.h"
#include "optim/adagrad.h"
#include "optim/adam.h"
#include "optim/lamb.h"
#include "optim/loss_scale.h"
#include "optim/novograd.h"
#include "optim/sgd.h"

// clang-format off
#define APEX_INSTANCES(OP, TASK)                                            \
  OP(Scale) OP(Axpby) OP(Clip) OP(Measure<L2Norm>) OP(Measure<MaxNorm>)     \
  TASK(optim::UpdateLossScale)                                              \
  TASK(optim::Prepare<optim::Adagrad>)  OP(optim::Update<optim::Adagrad>)   \
  TASK(optim::Prepare<optim::Adam>)     OP(optim::Update<optim::Adam>)      \
  TASK(optim::Prepare<optim::NovoGrad>) OP(optim::Update<optim::NovoGrad>)  \
  TASK(optim::Prepare<optim::Sgd>)      OP(optim::Update<optim::Sgd>)       \
  TASK(optim::Prepare<optim::Lamb>)     OP(optim::LambMoments) OP(optim::LambWeights)
// clang-format on
