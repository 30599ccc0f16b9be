// A tensor is a chain of small objects: Python's, the TensorImpl, its storage, and those of its
// gradient and its shard. They are seldom in the cache, so a walk would wait for link after link.
// These run ahead of the walk and prefetch, a link at a time. A wrong offset costs only speed.
#pragma once

#include <array>

#include "bindings/python.h"

namespace apex::bindings {

// Of the lines that hold the bytes at `offsets`.
template <size_t... kOffsets>
[[gnu::always_inline]] inline void prefetch(const void* object) {
  (__builtin_prefetch(static_cast<const char*>(object) + kOffsets), ...);
}

// A walk reads a TensorImpl's first pointers and its last fields, and seldom the sizes in between.
[[gnu::always_inline]] inline void prefetch_impl(const at::Tensor& tensor) {
  constexpr size_t kSize = sizeof(c10::TensorImpl);
  prefetch<16, kSize - 40, kSize - 1>(tensor.unsafeGetTensorImpl());
}

[[gnu::always_inline]] inline void prefetch_storage(const c10::TensorImpl& tensor) {
  prefetch<16, 63>(tensor.unsafe_storage().unsafeGetStorageImpl());
}

// For a walk that is about to read item `i` of a list of tensors.
[[gnu::always_inline]] inline void look_ahead(const Items& list, int64_t i,
                                              bool reads_sizes = false) {
  constexpr int64_t kStep = 4;  // items, whose work outlasts a miss
  if (i + 3 * kStep >= list.size()) return;
  prefetch<8>(list[i + 3 * kStep].ptr());
  if (const at::Tensor* tensor = as_tensor(list[i + 2 * kStep])) {
    prefetch_impl(*tensor);
    if (reads_sizes) prefetch<80>(tensor->unsafeGetTensorImpl());
  }
  if (const at::Tensor* tensor = as_tensor(list[i + kStep]))
    prefetch_storage(*tensor->unsafeGetTensorImpl());
}

// For params, whose chains are longer and branch. Each turn takes every chain one link further.
class ParamLookahead {
 public:
  static constexpr int kLead = 8;  // the links from a state dict to the storage of a shard in it

  // For a walk that is about to read param `i`.
  void pass(const Items& params, int64_t i) {
    if (i + kLead < params.size()) add(params[i + kLead]);
    turn();
  }

  // Takes any object, or null. A dict stands for its values.
  void add(py::handle object) {
    if (!object) return;
    prefetch<8, 16>(object.ptr());
    objects_.push(object.ptr());
  }

  // Call before Python code that may free what was added.
  void forget() { *this = {}; }

 private:
  // When it is full it loses its oldest items, which costs only their prefetch.
  template <class T>
  class Queue {
   public:
    void push(T* item) { items_[end_++ % kSize] = item; }
    void start_turn() { ripe_ = end_; }

    // Takes out what was pushed in earlier turns.
    template <class Visit>
    void drain(Visit visit) {
      const size_t end = ripe_;
      for (size_t i = std::exchange(begin_, end); i < end; ++i) visit(*items_[i % kSize]);
    }

   private:
    static constexpr size_t kSize = 32;
    std::array<T*, kSize> items_{};
    size_t begin_ = 0;
    size_t ripe_ = 0;
    size_t end_ = 0;
  };

  void add(const at::Tensor& tensor) {
    prefetch_impl(tensor);
    tensors_.push(tensor.unsafeGetTensorImpl());
  }

  void follow(PyObject& object) {
    if (PyDict_CheckExact(&object)) {
      prefetch<0, 64, 119>(
          reinterpret_cast<PyDictObject&>(object).ma_keys);  // a table of five strings
      dicts_.push(&object);
    } else if (const at::Tensor* tensor = as_tensor(&object)) {
      add(*tensor);
    }
  }

  void follow(const c10::TensorImpl& tensor) {
    prefetch_storage(tensor);
    if (tensor.is_python_dispatch()) {
      if (PyObject* object = tensor.pyobj_slot()->load_pyobj()) {
        prefetch<8, sizeof(THPVariable) + 8>(object);
        subclasses_.push(object);
      }
    }
    if (const void* autograd = tensor.autograd_meta()) {
      prefetch<0, 40>(autograd);
      with_grads_.push(&tensor);
    }
  }

  void turn() {
    objects_.start_turn();
    tensors_.start_turn();
    dicts_.start_turn();
    subclasses_.start_turn();
    with_grads_.start_turn();
    dicts_.drain([&](PyObject& dict) {
      PyObject* value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(&dict, &at, nullptr, &value) != 0;) add(value);
    });
    subclasses_.drain([&](PyObject& object) {
      add(slot<"_local_tensor">(&object));
      prefetch<8>(slot<"_spec">(&object).ptr());
    });
    with_grads_.drain([&](const c10::TensorImpl& tensor) { add(tensor.grad()); });
    objects_.drain([&](PyObject& object) { follow(object); });
    tensors_.drain([&](const c10::TensorImpl& tensor) { follow(tensor); });
  }

  Queue<PyObject> objects_;
  Queue<PyObject> dicts_;
  Queue<PyObject> subclasses_;
  Queue<const c10::TensorImpl> tensors_;
  Queue<const c10::TensorImpl> with_grads_;
};

}  // namespace apex::bindings
