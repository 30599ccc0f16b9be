// A tensor is a chain of small objects: Python's, the TensorImpl, its storage, and its gradient's.
// Thousands of them outgrow the cache, and a walk then waits for one link after another.
// This fetches each link for a batch of tensors at once, so that the waits overlap.
#pragma once

#include <c10/util/SmallVector.h>

#include "bindings/python.h"

namespace apex::bindings {

class WarmUp {
 public:
  static constexpr int64_t kBatch = 16;

  // Whether a walk over `size` items should warm up the next kBatch of them, from item `i` on.
  static bool is_due(int64_t i, int64_t size) {
    constexpr int64_t kFewestToOutgrowCache = 256;
    return i % kBatch == 0 && size >= kFewestToOutgrowCache;
  }

  // Takes any object. A dict stands for its values.
  void add(py::handle object) {
    __builtin_prefetch(object.ptr());
    objects_.push_back(object.ptr());
  }

  template <class List>
  void add_batch(const List& list, int64_t first, int64_t size) {
    for (int64_t i = first; i < std::min(first + kBatch, size); ++i) add(list[i]);
  }

  void run(bool with_grads) {
    const size_t given = objects_.size();
    for (size_t i = 0; i < given; ++i) {
      if (PyDict_CheckExact(objects_[i]))
        fetch(reinterpret_cast<PyDictObject*>(objects_[i])->ma_keys);
    }
    for (size_t i = 0; i < given; ++i) {
      PyObject* value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(objects_[i], &at, nullptr, &value) != 0;) add(value);
    }
    for (PyObject* object : objects_) {
      if (const at::Tensor* tensor = as_tensor(object)) add(*tensor);
    }
    if (with_grads) {
      const size_t count = tensors_.size();
      for (size_t i = 0; i < count; ++i) __builtin_prefetch(tensors_[i]->autograd_meta());
      for (size_t i = 0; i < count; ++i) {
        if (tensors_[i]->autograd_meta() != nullptr) add(tensors_[i]->grad());
      }
    }
    for (const c10::TensorImpl* tensor : tensors_) {
      const auto* storage =
          reinterpret_cast<const char*>(tensor->unsafe_storage().unsafeGetStorageImpl());
      __builtin_prefetch(storage);
      __builtin_prefetch(storage + kLineBytes);
    }
  }

 private:
  static constexpr int kLineBytes = 64;

  static void fetch(const void* object) {
    for (int line = 0; line < 4; ++line)
      __builtin_prefetch(static_cast<const char*>(object) + line * kLineBytes);
  }

  void add(const at::Tensor& tensor) {
    tensors_.push_back(tensor.unsafeGetTensorImpl());
    fetch(tensors_.back());
  }

  c10::SmallVector<PyObject*, 8 * kBatch> objects_;
  c10::SmallVector<const c10::TensorImpl*, 8 * kBatch> tensors_;
};

}  // namespace apex::bindings
