#pragma once

#include <pybind11/pybind11.h>

namespace apex::bindings {

void bind_optimizers(pybind11::module_& module);
void bind_muon(pybind11::module_& module);
void bind_amp_c(pybind11::module_& module);
void bind_clip_grad(pybind11::module_& module);
void bind_foreach(pybind11::module_& module);

}  // namespace apex::bindings
