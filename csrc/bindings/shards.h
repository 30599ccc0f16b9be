// Tensors of which this rank holds a part: DTensors, and plain ones where the user names a group.
// apex/_distributed.py decides which ranks to ask.
#pragma once

#include <ATen/ops/linalg_vector_norm.h>

#include "bindings/python.h"
#include "bindings/work.h"

namespace apex::bindings {

// Numbers the pairs of mesh and placements that a call meets.
using Spread = int;
inline constexpr Spread kPlain = 0;

// Turns the p-norms of this rank's rows, [rows][terms] in fp64, into those of all ranks' values.
class Exchange {
 public:
  Exchange(const py::tuple& plan, double p);

  // Of everything. norm_of(work, type, each) gives a device's norm in `type`, or those of `each`
  // of its rows, whose `spreads` the work holds. With no works, `home` says where the other ranks
  // have theirs, since each kind of device may have its own back end.
  template <class W, class NormOf>
  at::Tensor total(PerDevice<W>& works, c10::Device home, NormOf norm_of) const {
    const at::ScalarType type = std::ranges::any_of(works, &W::has_fp64) ? at::kDouble : at::kFloat;
    c10::SmallVector<at::Tensor, 2> norms;
    for (W& work : works) {
      const bool each = has_copies(work.spreads);
      // Ranks may differ in `type`, but must send the same.
      const at::Tensor own = norm_of(work, is_needed() ? at::kDouble : type, each);
      norms.push_back(each ? at::linalg_vector_norm(own.mul(weights(work, work.spreads)), p_)
                           : own);
    }
    return combine(norms, type, home);
  }

  // Of each whole tensor, in place, when the result is called. That call allocates nothing.
  std::function<void()> prepare_join(Work& work, const at::Tensor& norms,
                                     std::span<const Spread> rows) const;

 private:
  [[nodiscard]] bool is_needed() const { return !groups_.empty(); }
  // Whether any of the rows would count twice, since another rank holds the same values.
  [[nodiscard]] bool has_copies(std::span<const Spread> rows) const;

  // The norms' factors, with which a value that several ranks hold counts once in all.
  at::Tensor weights(Work& work, std::span<const Spread> rows) const;
  [[nodiscard]] at::Tensor combine(at::TensorList norms, at::ScalarType type,
                                   c10::Device home) const;

  std::vector<std::string> groups_;  // by name
  std::vector<double> copies_;       // of each value among those ranks, by Spread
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
  Local add(py::handle object, const at::Tensor& grad) {
    const at::Tensor& param = THPVariable_Unpack(object.ptr());
    if (is_subclass(param)) return add_subclass(object, param, grad);
    has_plain_ = true;
    return {kPlain, param, grad};
  }

  [[nodiscard]] bool has_dtensors() const { return !spreads_.empty(); }

  // `group` is a grad_norm_group.
  [[nodiscard]] Exchange exchange(py::handle group, double p) const;

 private:
  Local add_subclass(py::handle object, const at::Tensor& param, const at::Tensor& grad);

  std::function<py::object()> all_params_;
  std::vector<std::pair<py::object, py::object>> spreads_;  // those after kPlain
  bool has_plain_ = false;
};

}  // namespace apex::bindings
