#include "bindings/module.h"

#include "bindings/norm_ops.h"
#include "bindings/python.h"
#include "bindings/tensor_ops.h"
#include "norm/layout.h"

namespace apex::bindings {
namespace {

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
      .def_readonly("row_spacing", &Layout::row_spacing)
      .def_readonly("shared_bytes", &Layout::shared_bytes)
      .def("first_row_and_step", [](const Layout& layout, int block) {
        return std::pair(layout.classes.first_row(block), layout.classes.row_step(block));
      });
  module.def("norm_layouts", [](int64_t rows, int64_t width, int bytes, bool residual,
                                int multiprocessors, int shared_bytes, bool has_clusters) {
    const norm::Workload work{rows, width, bytes};
    const norm::Gpu gpu{multiprocessors, shared_bytes, has_clusters};
    const int staged_bytes = (2 * norm::kStages + (residual ? 1 : 0)) * bytes;
    return std::pair(forward_layout(work, residual, gpu),
                     backward_layout(work, bytes == 8 ? 2 : 3, staged_bytes, gpu));
  });
  module.def("tiled_norm_layout",
             [](int64_t rows, int64_t width, int bytes, bool backward, int staged_bytes,
                int multiprocessors, int shared_bytes, bool has_clusters) {
               return norm::tiled_layout({rows, width, bytes}, backward, staged_bytes,
                                         {multiprocessors, shared_bytes, has_clusters});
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
  bind_muon(module);
  bind_amp_c(module);
  bind_clip_grad(module);
  bind_foreach(module);
  bind_norm_layouts(module);
  // The operators without the boxing of torch.ops, which costs more than a small kernel does.
  define(module, "norm", NormOp::call);
  define(module, "argmax", ArgMaxOp::call);
  define(module, "dot", DotOp::call);
  define(module, "smooth_l1", SmoothL1Op::call);
  define(module, "cross_entropy", CrossEntropyOp::call);
  // For NVIDIA's raw modules, whose results have no history.
  define(module, "raw_norm", NormOp::call_below_autograd);
  define(module, "raw_norm_backward", NormBackwardOp::call_below_autograd);
  define(module, "raw_cross_entropy", CrossEntropyOp::call_below_autograd);
  define(module, "raw_cross_entropy_backward", CrossEntropyBackwardOp::call_below_autograd);
}

}  // namespace apex::bindings
