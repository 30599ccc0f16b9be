// Tensors of which this rank holds a part: DTensors, and plain ones where the user names a group.
// apex/_distributed.py decides which ranks to ask, and runs the collectives.
#pragma once

#include "bindings/python.h"
#include "bindings/work.h"

namespace apex::bindings {

// Numbers the pairs of mesh and placements that a call meets.
using Spread = int;
inline constexpr Spread kPlain = 0;

inline bool is_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

const at::Tensor& shard_of_subclass(py::handle object, const at::Tensor& tensor);

// As as_tensor(), but of a DTensor its own shard.
inline const at::Tensor* as_local_tensor(py::handle object) {
  const at::Tensor* tensor = as_tensor(object);
  return tensor != nullptr && is_subclass(*tensor) ? &shard_of_subclass(object, *tensor) : tensor;
}

// Turns the p-norms of this rank's rows, [rows][terms] in fp64, into those of all ranks' values.
class Exchange {
 public:
  Exchange(const py::tuple& plan, double p);

  [[nodiscard]] bool is_needed() const { return !groups_.empty(); }

  // Scales the norms, so that a value which several ranks hold counts once in all.
  at::Tensor weigh(Work& work, const at::Tensor& norms, std::span<const Spread> rows) const;

  // Of everything, from each device's weighed norms. With none, `home` says where the others have
  // theirs, since each kind of device may have its own back end.
  [[nodiscard]] at::Tensor total(at::TensorList weighed, at::ScalarType type,
                                 c10::Device home) const;

  // Of each whole tensor, in place.
  void join(Work& work, const at::Tensor& norms, std::span<const Spread> rows) const;

 private:
  [[nodiscard]] at::Tensor across_ranks(const at::Tensor& weighed) const;

  py::tuple groups_;
  std::vector<double> copies_;  // of each value among those ranks, by Spread
  double p_;
};

class Shards {
 public:
  explicit Shards(std::function<py::object()> all_params) : all_params_(std::move(all_params)) {}

  struct Local {
    Spread spread;
    const at::Tensor& weight;
    const at::Tensor& grad;
  };

  // This rank's part of a param that has a gradient. One that is spread otherwise is replaced.
  Local add(py::handle object) {
    const at::Tensor& param = THPVariable_Unpack(object.ptr());
    if (is_subclass(param)) return add_subclass(object, param);
    has_plain_ = true;
    return {kPlain, param, param.unsafeGetTensorImpl()->grad()};
  }

  [[nodiscard]] bool has_dtensors() const { return !spreads_.empty(); }

  // `group` is a grad_norm_group.
  [[nodiscard]] Exchange exchange(py::handle group, double p) const;

 private:
  Local add_subclass(py::handle object, const at::Tensor& param);

  std::function<py::object()> all_params_;
  std::vector<std::pair<py::object, py::tuple>> spreads_;  // those after kPlain
  bool has_plain_ = false;
};

}  // namespace apex::bindings
