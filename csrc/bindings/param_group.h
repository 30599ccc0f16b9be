// Reads one of a torch.optim.Optimizer's param_groups.
#pragma once

#include "bindings/python.h"
#include "optim/adam.h"

namespace apex::bindings {

class ParamGroup {
 public:
  ParamGroup(py::handle dict, int64_t index) : dict_(dict), index_(index) {
    TORCH_CHECK_TYPE(PyDict_Check(dict.ptr()), "param_groups[", index, "] must be a dict");
  }

  [[nodiscard]] py::handle dict() const { return dict_; }
  [[nodiscard]] int64_t index() const { return index_; }

  template <Literal kKey>
  [[nodiscard]] py::handle get() const {
    const py::handle value = find(dict_, interned<kKey>());
    TORCH_CHECK_VALUE(value, "param_groups[", index_, "] has no '", kKey.text, "'");
    return value;
  }

  template <Literal kKey>
  [[nodiscard]] double number() const {
    return as_double(get<kKey>());
  }

  template <Literal kKey>
  [[nodiscard]] bool flag(bool if_missing = false) const {
    const py::handle value = find(dict_, interned<kKey>());
    return value ? value.cast<bool>() : if_missing;
  }

  [[nodiscard]] std::pair<double, double> betas() const {
    const Items pair(get<"betas">(), "betas must be a pair");
    TORCH_CHECK_VALUE(pair.size() == 2, "param_groups[", index_, "]['betas'] must be a pair");
    return {as_double(pair[0]), as_double(pair[1])};
  }

  // How the moments of params up to fp32 are stored.
  [[nodiscard]] at::ScalarType state_dtype() const {
    const py::handle value = find(dict_, interned<"state_dtype">());
    return value && !value.is_none() ? value.cast<at::ScalarType>() : at::kFloat;
  }

  [[nodiscard]] Items params() const {
    return Items(get<"params">(), "a group's params must be a list");
  }

  // For error messages.
  [[nodiscard]] std::string param_name(int64_t i) const {
    std::string name = c10::str("param_groups[", index_, "]['params'][", i, "]");
    const py::handle names = find(dict_, interned<"param_names">());
    if (names && i < static_cast<int64_t>(py::len(names))) {
      name += " (" + std::string(py::str(names[py::int_(i)])) + ")";
    }
    return name;
  }

 private:
  py::handle dict_;
  int64_t index_;
};

inline optim::Adam::Options adam_options(const ParamGroup& group, bool decoupled) {
  const auto [beta1, beta2] = group.betas();
  return {.beta1 = beta1,
          .beta2 = beta2,
          .eps = group.number<"eps">(),
          .weight_decay = group.number<"weight_decay">(),
          .decoupled = decoupled,
          .bias_correction = group.flag<"bias_correction">(true)};
}

}  // namespace apex::bindings
