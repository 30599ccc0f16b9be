// Reading Python objects at the cost of a pointer chase: these run once per tensor in every step.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <span>

#include "bindings/executor.h"
#include "bindings/literal.h"

namespace apex::bindings {

template <Literal kText>
py::handle interned() {
  static const py::handle name = PyUnicode_InternFromString(kText.text);
  return name;
}

// Null if the key is missing.
inline py::handle find(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

// Null for anything else, and for a null handle. Lives as long as the object.
inline const at::Tensor* as_tensor(py::handle object) {
  // THPVariable_Check() would ask a subclass's metaclass, which takes several times as long.
  auto* const tensor_type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  return object && PyObject_TypeCheck(object.ptr(), tensor_type) ? &THPVariable_Unpack(object.ptr())
                                                                 : nullptr;
}

inline double as_double(py::handle object) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

// A Python number or a one-element tensor.
inline Scalar as_scalar(Executor& executor, py::handle object, const char* name) {
  const at::Tensor* tensor = PyFloat_CheckExact(object.ptr()) ? nullptr : as_tensor(object);
  return tensor != nullptr ? executor.scalar(*tensor, name) : as_double(object);
}

// The items of any iterable; of a list or tuple, without a copy.
class Items {
 public:
  explicit Items(py::handle iterable, const char* error = "expected a sequence")
      : owner_(py::reinterpret_steal<py::object>(PySequence_Fast(iterable.ptr(), error))) {
    if (!owner_) throw py::error_already_set();
  }

  [[nodiscard]] py::handle sequence() const { return owner_; }
  [[nodiscard]] int64_t size() const { return PySequence_Fast_GET_SIZE(owner_.ptr()); }
  py::handle operator[](int64_t i) const { return PySequence_Fast_GET_ITEM(owner_.ptr(), i); }

 private:
  py::object owner_;
};

// Binds a function so that PyTorch's C++ errors and warnings reach Python as its own do.
template <class Function>
void define(py::module_& module, const char* name, Function function) {
  module.def(name, torch::wrap_pybind_function(std::move(function)));
}

}  // namespace apex::bindings
