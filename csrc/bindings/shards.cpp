#include "bindings/shards.h"

#include <torch/csrc/distributed/Placement.h>

#include "bindings/collective.h"
#include "multi_tensor/arithmetic.h"

namespace apex::bindings {
namespace {

template <Literal kName>
py::object distributed() {
  static const py::handle module = py::module_::import("apex._distributed").release();
  return module.attr(interned<kName>());
}

py::object placements_of(py::handle spec) { return spec.attr(interned<"placements">()); }

template <class Same>
bool all_pairs(py::handle first, py::handle second, Same same) {
  const Items a(first);
  const Items b(second);
  bool equal = a.size() == b.size();
  for (int64_t i = 0; equal && i < a.size(); ++i) equal = same(a[i], b[i]);
  return equal;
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

Shards::Local Shards::add_subclass(py::handle object, const at::Tensor& param,
                                   const at::Tensor& whole_grad) {
  const at::Tensor* weight = shard_in(object);
  if (weight == nullptr) return {kPlain, param, whole_grad};  // Work::row() refuses it
  const py::handle spec = slot<"_spec">(object);
  const py::object mesh = spec.attr(interned<"mesh">());
  const py::object placements = placements_of(spec);

  const py::handle grad = subclass_object(whole_grad);
  const at::Tensor* grad_shard = grad ? shard_in(grad) : nullptr;
  const auto is_spread_alike = [&](py::handle other) {
    return other.is(spec) || all_pairs(placements, placements_of(other), same_placement);
  };
  if (grad_shard == nullptr || is_subclass(*grad_shard) || !is_spread_alike(slot<"_spec">(grad))) {
    distributed<"align_gradients">()(all_params_());
    grad_shard = shard_in(subclass_object(grad_of(param)));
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
    : groups_(plan[0].cast<std::vector<std::string>>()),
      copies_(plan[1].cast<std::vector<double>>()),
      p_(p) {
  TORCH_CHECK_VALUE(p > 0 || !is_needed(), "a norm across ranks needs a positive norm_type");
}

bool Exchange::has_copies(std::span<const Spread> rows) const {
  return is_needed() && !std::isinf(p_) &&
         std::ranges::any_of(rows, [&](Spread spread) { return copies_[spread] != 1; });
}

at::Tensor Exchange::weights(Work& work, std::span<const Spread> rows) const {
  std::vector<double> values(rows.size());
  std::ranges::transform(rows, values.begin(),
                         [&](Spread spread) { return std::pow(copies_[spread], -1 / p_); });
  at::Tensor factors = work.empty({std::ssize(rows), 1}, at::kDouble);
  work.run([&](const auto& backend) {
    multi_tensor::upload(backend, values, factors.mutable_data_ptr<double>());
  });
  return factors;
}

at::Tensor Exchange::combine(at::TensorList norms, at::ScalarType type, c10::Device home) const {
  if (!is_needed()) return combine_norms(norms, p_);
  const at::Tensor norm =
      norms.empty() ? empty_on(home, {}, at::kDouble).zero_() : combine_norms(norms, p_);
  prepare_exchange(groups_, norm, p_)();
  return norm.to(type, /*non_blocking=*/false, /*copy=*/true);  // Python must not get `norm`
}

std::function<void()> Exchange::prepare_join(Work& work, const at::Tensor& norms,
                                             std::span<const Spread> rows) const {
  if (!is_needed()) return [] {};
  return [norms, factors = has_copies(rows) ? weights(work, rows) : at::Tensor(),
          exchange = prepare_exchange(groups_, norms, p_)] {
    if (factors.defined()) norms.mul_(factors);
    exchange();
  };
}

}  // namespace apex::bindings
