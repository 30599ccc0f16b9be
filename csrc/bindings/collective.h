// Combines norms across the ranks of torch.distributed's process groups.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <string>

namespace apex::bindings {

// Returns a function that makes `norms` the p-norms of all ranks' own, over each of the named
// groups in turn, and allocates nothing.
//
// Python must never see `norms`. A thread of gloo's drops the tensors after the collective has
// returned. For one with a Python object it takes the GIL, which aborts an exiting interpreter.
std::function<void()> prepare_exchange(std::span<const std::string> groups, const at::Tensor& norms,
                                       double p);

}  // namespace apex::bindings
