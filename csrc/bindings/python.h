// Reading Python objects at the cost of a pointer chase: these run once per tensor in every step.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
// After Python.h.
#include <structmember.h>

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

[[gnu::always_inline]] inline bool is_plain_tensor(py::handle object) {
  return THPVariable_CheckExact(object.ptr());
}

// Null for anything else. Lives as long as the object.
[[gnu::always_inline]] inline const at::Tensor* as_tensor(py::handle object) {
  // THPVariable_Check() would ask a subclass's metaclass, which takes several times as long.
  auto* const tensor_type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  const bool is_tensor =
      is_plain_tensor(object) || PyType_IsSubtype(Py_TYPE(object.ptr()), tensor_type) != 0;
  if (!is_tensor) [[unlikely]]
    return nullptr;
  return &THPVariable_Unpack(object.ptr());
}

// Tensor::grad() would warn about a tensor that is no leaf.
inline const at::Tensor& grad_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->grad();
}

// Zero if the class has no such slot.
[[gnu::noinline]] inline Py_ssize_t slot_offset(py::handle type, const char* name) {
  const py::object found = py::getattr(type, name, py::none());
  return Py_IS_TYPE(found.ptr(), &PyMemberDescr_Type)
             ? reinterpret_cast<PyMemberDescrObject*>(found.ptr())->d_member->offset
             : 0;
}

// An attribute that the object's class declares in __slots__, or null. Lives as long as it is set.
template <Literal kName>
py::handle slot(py::handle object) {
  static constinit py::handle known_type;  // guarded by the GIL
  static Py_ssize_t offset = 0;
  if (const py::handle type = py::type::handle_of(object); !type.is(known_type)) [[unlikely]] {
    offset = slot_offset(type, kName.text);
    std::exchange(known_type, type.inc_ref()).dec_ref();
  }
  return offset != 0 ? *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset)
                     : nullptr;
}

inline bool is_subclass(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// A subclass's Python object lives as long as its tensor. Null for a plain tensor.
inline py::handle subclass_object(const at::Tensor& tensor) {
  return is_subclass(tensor) ? tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() : nullptr;
}

// Null if the object is no DTensor.
inline const at::Tensor* shard_in(py::handle object) {
  const py::handle shard = slot<"_local_tensor">(object);
  return shard ? as_tensor(shard) : nullptr;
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

// The items of any iterable; of a list or tuple, without a copy, so its length must stay.
class Items {
 public:
  explicit Items(py::handle iterable, const char* error = "expected a sequence")
      : owner_(py::reinterpret_steal<py::object>(PySequence_Fast(iterable.ptr(), error))) {
    if (!owner_) throw py::error_already_set();
    items_ = PySequence_Fast_ITEMS(owner_.ptr());
    size_ = PySequence_Fast_GET_SIZE(owner_.ptr());
  }

  [[nodiscard]] py::handle sequence() const { return owner_; }
  [[nodiscard]] int64_t size() const { return size_; }
  py::handle operator[](int64_t i) const { return items_[i]; }

 private:
  py::object owner_;
  PyObject** items_;
  int64_t size_;
};

// Binds a function so that PyTorch's C++ errors and warnings reach Python as its own do.
template <class Function>
void define(py::module_& module, const char* name, Function function) {
  module.def(name, torch::wrap_pybind_function(std::move(function)));
}

}  // namespace apex::bindings
