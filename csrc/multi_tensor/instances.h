// Everything that the two traversals are compiled for.
#pragma once

#include "loss/smooth_l1.h"
#include "multi_tensor/arithmetic.h"
#include "multi_tensor/ops.h"
#include "optim/adagrad.h"
#include "optim/adam.h"
#include "optim/lamb.h"
#include "optim/loss_scale.h"
#include "optim/novograd.h"
#include "optim/sgd.h"
#include "reduce/dot.h"

// clang-format off
#define APEX_INSTANCES(OP, TASK)                                            \
  OP(Scale) OP(Axpby) OP(Clip) OP(Measure<L2Norm>) OP(Measure<MaxNorm>)     \
  TASK(Upload) OP(Unary<Abs>) OP(Unary<Exp>) OP(Ternary<Lerp>) OP(Copy)     \
  OP(Binary<Add>) OP(Binary<Multiply>) OP(Binary<Divide>) OP(Binary<Remainder>) \
  OP(reduce::Dot)                                                           \
  OP(loss::SmoothL1Total) OP(loss::SmoothL1Each) OP(loss::SmoothL1Gradient) \
  TASK(optim::UpdateLossScale)                                              \
  TASK(optim::Prepare<optim::Adagrad>)  OP(optim::Update<optim::Adagrad>)   \
  TASK(optim::Prepare<optim::Adam>)     OP(optim::Update<optim::Adam>)      \
  TASK(optim::Prepare<optim::NovoGrad>) OP(optim::Update<optim::NovoGrad>)  \
  TASK(optim::Prepare<optim::Sgd>)      OP(optim::Update<optim::Sgd>)       \
  TASK(optim::Prepare<optim::Lamb>)     OP(optim::LambMoments) OP(optim::LambWeights)
// clang-format on
