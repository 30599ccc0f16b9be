// Everything that the two traversals are compiled for.
#pragma once

#include "loss/smooth_l1.h"
#include "multi_tensor/arithmetic.h"
#include "multi_tensor/ops.h"
#include "optim/adagrad.h"
#include "optim/adam.h"
#include "optim/lamb.h"
#include "optim/loss_scale.h"
#include "optim/muon.h"
#include "optim/novograd.h"
#include "optim/sgd.h"
#include "reduce/dot.h"

// clang-format off
#define APEX_INSTANCES(OP, TASK)                                                             \
  OP(Scale) OP(Axpby) OP(Clip) OP(Measure<L2Norm>) OP(Measure<MaxNorm>)                      \
  TASK(Upload) OP(Unary<Abs>) OP(Unary<Exp>) OP(Ternary<Lerp>) OP(Copy)                      \
  OP(Binary<Add>) OP(Binary<Multiply>) OP(Binary<Divide>) OP(Binary<Remainder>)              \
  OP(reduce::Dot) OP(loss::SmoothL1Total) OP(loss::SmoothL1Each) OP(loss::SmoothL1Gradient)  \
  TASK(optim::UpdateLossScale) OP(optim::DecodeMoments) OP(optim::EncodeMoments)             \
  TASK(optim::Prepare<optim::Adagrad>)  OP(optim::PlainUpdate<optim::Adagrad>)               \
  TASK(optim::Prepare<optim::Adam>)     OP(optim::PlainUpdate<optim::Adam>)                  \
                                        OP(optim::BFloat16Update<optim::Adam, kUnused>)      \
                                        OP(optim::BFloat16Update<optim::Adam, kUpdate>)      \
                                        OP(optim::Int8Update<optim::Adam, kUnused>)          \
                                        OP(optim::Int8Update<optim::Adam, kUpdate>)          \
  TASK(optim::Prepare<optim::NovoGrad>) OP(optim::PlainUpdate<optim::NovoGrad>)              \
  TASK(optim::Prepare<optim::Sgd>)      OP(optim::PlainUpdate<optim::Sgd>)                   \
                                        OP(optim::BFloat16Update<optim::Sgd, kUpdate>)       \
  TASK(optim::Prepare<optim::Lamb>)     OP(optim::LambMoments) OP(optim::LambWeights)        \
  TASK(optim::Prepare<optim::Muon>)     OP(optim::MuonMomentum) OP(optim::MuonNormalize)     \
                                        OP(optim::MuonWeights)
// clang-format on
