// A tensor is a chain of small objects: Python's, the TensorImpl, its storage, and those of its
// gradient and its shard. They are seldom in the cache, so a walk would wait for link after link.
// These run ahead of the walk and prefetch, a link at a time. A wrong offset costs only speed.
#pragma once

#include "bindings/python.h"

namespace apex::bindings {

// Of the lines that hold the bytes at `offsets`.
template <size_t... kOffsets>
[[gnu::always_inline]] inline void prefetch(const void* object) {
  (__builtin_prefetch(static_cast<const char*>(object) + kOffsets), ...);
}

// Its type, and the first fields after that.
[[gnu::always_inline]] inline void prefetch_object(py::handle object) {
  prefetch<8, 16>(object.ptr());
}

// A walk reads a TensorImpl's first pointers and its last fields, and seldom the sizes in between.
[[gnu::always_inline]] inline void prefetch_impl(const at::Tensor& tensor) {
  constexpr size_t kSize = sizeof(c10::TensorImpl);
  prefetch<16, kSize - 32, kSize - 1>(tensor.unsafeGetTensorImpl());
}

[[gnu::always_inline]] inline void prefetch_storage(const at::Tensor& tensor) {
  prefetch<16, 63>(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

// For a walk that is about to read item `i` of a list of tensors.
[[gnu::always_inline]] inline void look_ahead(const Items& list, int64_t i,
                                              bool reads_sizes = false) {
  constexpr int64_t kStep = 4;  // items, whose work outlasts a miss
  if (i + 3 * kStep >= list.size()) return;
  prefetch_object(list[i + 3 * kStep]);
  if (const at::Tensor* tensor = as_tensor(list[i + 2 * kStep])) {
    prefetch_impl(*tensor);
    if (reads_sizes) prefetch<80>(tensor->unsafeGetTensorImpl());
  }
  if (const at::Tensor* tensor = as_tensor(list[i + kStep])) prefetch_storage(*tensor);
}

// The same for params and their gradients, where one item's work outlasts a miss.
[[gnu::flatten]] inline void look_ahead_of_param(const Items& params, int64_t i) {
  if (i + 8 >= params.size()) return;
  const auto at = [&](int ahead, auto visit) {
    if (const at::Tensor* param = as_tensor(params[i + ahead])) visit(*param);
  };
  prefetch_object(params[i + 8]);
  at(7, [](const at::Tensor& param) { prefetch_impl(param); });
  at(6, [](const at::Tensor& param) {
    prefetch_storage(param);
    prefetch<0, 40>(param.unsafeGetTensorImpl()->autograd_meta());
  });
  at(5, [](const at::Tensor& param) { prefetch_impl(grad_of(param)); });
  bool is_sharded = false;
  at(4, [&](const at::Tensor& param) {
    const at::Tensor& grad = grad_of(param);
    prefetch_storage(grad);
    is_sharded = is_subclass(grad);
    if (is_sharded) prefetch<8, sizeof(THPVariable) + 8>(subclass_object(grad).ptr());
  });
  if (!is_sharded) return;

  const auto at_shards = [&](int ahead, auto visit) {
    at(ahead, [&](const at::Tensor& param) {
      for (const py::handle object : {params[i + ahead], subclass_object(grad_of(param))}) {
        if (object) visit(object);
      }
    });
  };
  at_shards(3, [](py::handle object) {
    prefetch_object(slot<"_local_tensor">(object));
    prefetch_object(slot<"_spec">(object));
  });
  at_shards(2, [](py::handle object) {
    if (const at::Tensor* shard = shard_in(object)) prefetch_impl(*shard);
  });
  at_shards(1, [](py::handle object) {
    if (const at::Tensor* shard = shard_in(object)) prefetch_storage(*shard);
  });
}

}  // namespace apex::bindings
