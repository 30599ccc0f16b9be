#include "bindings/module.h"

#include "bindings/norm_ops.h"
#include "bindings/python.h"

namespace apex::bindings {
namespace {

// Calls an operator without the boxing of torch.ops, which costs more than a small norm does.
template <class Result, class... Arguments>
auto unboxed(const c10::TypedOperatorHandle<Result(Arguments...)>& op) {
  return [op](Arguments... arguments) { return op.call(arguments...); };
}

}  // namespace

PYBIND11_MODULE(_C, module) {
#ifdef APEX_WITH_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
  bind_optimizers(module);
  bind_amp_c(module);
  bind_clip_grad(module);
  define(module, "norm", unboxed(norm_op()));
  define(module, "norm_backward", unboxed(norm_backward_op()));
}

}  // namespace apex::bindings
