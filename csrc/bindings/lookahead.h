#pragma once

#include <c10/core/TensorImpl.h>

#include "bindings/python.h"

namespace apex::bindings {

// A walk over thousands of tensors spends most of its time on cache misses, one pointer after
// another. Going over a window of them a level at a time lets those misses overlap.
class Lookahead {
 public:
  static constexpr int64_t kWindow = 16;

  void add(const at::Tensor& tensor) {
    const c10::TensorImpl* impl = tensors_.emplace_back(tensor.unsafeGetTensorImpl());
    for (size_t offset = 0; offset < sizeof(*impl); offset += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const char*>(impl) + offset);
    }
  }

  void add(py::handle object) {
    if (THPVariable_CheckExact(object.ptr())) add(THPVariable_Unpack(object.ptr()));
  }

  void add_values(py::handle dict) {
    if (!dict || !PyDict_Check(dict.ptr())) return;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, nullptr, &value) != 0;) {
      __builtin_prefetch(values_.emplace_back(value));
    }
  }

  // Adds the gradients of the tensors so far.
  void add_grads() {
    for (size_t i = 0, count = tensors_.size(); i < count; ++i) add(tensors_[i]->grad());
  }

  void reach_storages() {
    for (PyObject* value : values_) add(value);
    for (const c10::TensorImpl* tensor : tensors_) {
      const auto* storage =
          reinterpret_cast<const char*>(tensor->unsafe_storage().unsafeGetStorageImpl());
      __builtin_prefetch(storage);
      __builtin_prefetch(storage + kCacheLineBytes);
    }
  }

 private:
  static constexpr size_t kCacheLineBytes = 64;

  c10::SmallVector<const c10::TensorImpl*, 8 * kWindow> tensors_;
  c10::SmallVector<PyObject*, 6 * kWindow> values_;
};

}  // namespace apex::bindings
