#include "bindings/shards.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <torch/csrc/distributed/Placement.h>

#include "multi_tensor/arithmetic.h"

namespace apex::bindings {
namespace {

template <Literal kName>
py::object distributed() {
  static const py::handle module = py::module_::import("apex._distributed").release();
  return module.attr(interned<kName>());
}

py::object object_of(const at::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

// Null if the object is no DTensor.
const at::Tensor* shard_in(py::handle object) {
  return as_tensor(py::getattr(object, interned<"_local_tensor">(), nullptr));  // which it owns
}

py::tuple placements_of(py::handle spec) { return spec.attr(interned<"placements">()); }

template <class Same>
bool all_pairs(const py::tuple& a, const py::tuple& b, Same same) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), same);
}

bool same_kind(py::handle a, py::handle b) { return Py_TYPE(a.ptr()) == Py_TYPE(b.ptr()); }

// Python's == on two Shards takes as long as all the rest of a tensor's work.
bool same_placement(py::handle a, py::handle b) {
  using torch::distributed::Shard;
  if (a.is(b) || !same_kind(a, b)) return a.is(b);
  static py::detail::make_caster<Shard> first, second;  // guarded by the GIL
  if (!first.load(a, false) || !second.load(b, false)) return a.equal(b);
  return static_cast<Shard&>(first) == static_cast<Shard&>(second);
}

}  // namespace

const at::Tensor& shard_of_subclass(py::handle object, const at::Tensor& tensor) {
  const at::Tensor* shard = shard_in(object);
  return shard != nullptr ? *shard : tensor;
}

Shards::Local Shards::add_subclass(py::handle object, const at::Tensor& param) {
  const at::Tensor& grad = param.unsafeGetTensorImpl()->grad();
  const at::Tensor* weight = shard_in(object);
  if (weight == nullptr) return {kPlain, param, grad};  // Work::row() refuses it
  const py::object spec = object.attr(interned<"_spec">());
  const py::object mesh = spec.attr(interned<"mesh">());
  const py::tuple placements = placements_of(spec);

  const py::object grad_object = object_of(grad);
  const at::Tensor* grad_shard = shard_in(grad_object);
  if (grad_shard == nullptr || is_subclass(*grad_shard) ||
      !all_pairs(placements, placements_of(grad_object.attr(interned<"_spec">())),
                 same_placement)) {
    distributed<"align_gradients">()(all_params_());
    grad_shard = shard_in(object_of(param.unsafeGetTensorImpl()->grad()));
  }

  // Along which dimension a tensor is cut does not matter to a norm.
  const auto known = std::ranges::find_if(spreads_, [&](const auto& spread) {
    return spread.first.equal(mesh) && all_pairs(spread.second, placements, same_kind);
  });
  const auto index = static_cast<Spread>(known - spreads_.begin());
  if (known == spreads_.end()) spreads_.emplace_back(mesh, placements);
  return {kPlain + 1 + index, *weight, *grad_shard};
}

Exchange Shards::exchange(py::handle group, double p) const {
  return {distributed<"plan_exchange">()(spreads_, has_plain_, group), p};
}

Exchange::Exchange(const py::tuple& plan, double p)
    : groups_(plan[0]), copies_(plan[1].cast<std::vector<double>>()), p_(p) {
  TORCH_CHECK_VALUE(p > 0 || !is_needed(), "a norm across ranks needs a positive norm_type");
}

at::Tensor Exchange::weigh(Work& work, const at::Tensor& norms,
                           std::span<const Spread> rows) const {
  const auto is_single = [&](Spread spread) { return copies_[spread] == 1; };
  if (std::isinf(p_) || std::ranges::all_of(rows, is_single)) return norms;
  std::vector<double> weights(rows.size());
  std::ranges::transform(rows, weights.begin(),
                         [&](Spread spread) { return std::pow(copies_[spread], -1 / p_); });
  const at::Tensor factors = work.empty({std::ssize(rows), 1}, at::kDouble);
  work.run([&](const auto& backend) {
    multi_tensor::upload(backend, weights, factors.mutable_data_ptr<double>());
  });
  return norms.mul(factors);
}

at::Tensor Exchange::total(at::TensorList weighed, at::ScalarType type, c10::Device home) const {
  std::vector<at::Tensor> totals;
  if (weighed.empty()) totals.push_back(empty_on(home, {}, at::kDouble).zero_());
  for (const at::Tensor& norms : weighed) totals.push_back(at::linalg_vector_norm(norms, p_));
  return across_ranks(combine_norms(totals, p_)).to(type);
}

void Exchange::join(Work& work, const at::Tensor& norms, std::span<const Spread> rows) const {
  if (is_needed()) norms.copy_(across_ranks(weigh(work, norms, rows)));
}

at::Tensor Exchange::across_ranks(const at::Tensor& weighed) const {
  return distributed<"norm_across">()(groups_, weighed, p_).cast<at::Tensor>();
}

}  // namespace apex::bindings
