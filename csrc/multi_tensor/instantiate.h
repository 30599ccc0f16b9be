// For the files of csrc/instances/, which list what the traversals are compiled for. Each is
// compiled once for each device, and there are several so that a change rebuilds little.
#pragma once

#ifdef __CUDACC__
#include "multi_tensor/apply_cuda.cuh"
#define APEX_BACKEND Cuda
#define APEX_TASK(...) template void run_each(const Cuda&, const __VA_ARGS__&, int)
#else
#include "multi_tensor/apply_cpu.h"
#define APEX_BACKEND Cpu
#define APEX_TASK(...) static_assert(true, "the CPU runs tasks inline")
#endif

#define APEX_OP(...)                                                              \
  template void apply(const APEX_BACKEND&, const __VA_ARGS__&, Rows<__VA_ARGS__>, \
                      const Reduction<__VA_ARGS__>&)

// The scalar work of an optimizer's rule.
#define APEX_PREPARE(Rule)                            \
  APEX_TASK(optim::Prepare<Rule, kSmallLaunchBytes>); \
  APEX_TASK(optim::Prepare<Rule, kLargeLaunchBytes>)
