#include "bindings/module.h"

#include "bindings/norm_ops.h"
#include "bindings/python.h"
#include "norm/layout.h"

namespace apex::bindings {
namespace {

// Calls an operator without the boxing of torch.ops, which costs more than a small norm does.
template <class Result, class... Arguments>
auto unboxed(const c10::TypedOperatorHandle<Result(Arguments...)>& op) {
  return [op](Arguments... arguments) { return op.call(arguments...); };
}

// So that the layouts can be tested without a GPU.
void bind_norm_layouts(py::module_& module) {
  using norm::Layout;
  py::class_<Layout>(module, "NormLayout")
      .def_readonly("packs", &Layout::packs)
      .def_readonly("team_threads", &Layout::team_threads)
      .def_readonly("teams_per_block", &Layout::teams_per_block)
      .def_readonly("slices", &Layout::slices)
      .def_readonly("clustered", &Layout::clustered)
      .def_readonly("row_blocks", &Layout::row_blocks)
      .def_readonly("shared_bytes", &Layout::shared_bytes);
  module.def("norm_layouts", [](int64_t rows, int64_t width, int bytes, bool residual,
                                int multiprocessors, int shared_bytes, bool has_clusters) {
    const norm::Workload work{rows, width, bytes};
    const norm::Gpu gpu{multiprocessors, shared_bytes, has_clusters};
    const int packs = norm::backward_packs(bytes, norm::is_narrow(work));
    const int staged_bytes = (2 * norm::kStages + (residual ? 1 : 0)) * bytes;
    return std::pair(forward_layout(work, residual, gpu),
                     backward_layout(work, packs, staged_bytes, gpu));
  });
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
  bind_norm_layouts(module);
  define(module, "norm", unboxed(norm_op()));
  define(module, "norm_backward", unboxed(norm_backward_op()));
}

}  // namespace apex::bindings
