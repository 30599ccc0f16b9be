// apex.ops.foreach. The engine takes the rows that it can. ATen takes the others afterwards, one by
// one: integers, broadcasts, other devices, tensors that autograd follows or that are listed twice.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include "bindings/lookahead.h"
#include "bindings/module.h"
#include "bindings/work.h"
#include "multi_tensor/arithmetic.h"

namespace apex::bindings {
namespace {

using at::Tensor;
using py::handle;

// A list with an item for each tensor, or one item for them all. Items are tensors or numbers.
class Argument {
 public:
  Argument(handle object, const char* name, int64_t length)
      : name(name), object_(object), shared_(as_tensor(object)) {
    // A failed iter() costs an exception, so the usual number is ruled out first.
    if (shared_ || PyFloat_Check(object.ptr()) || !py::isinstance<py::iterable>(object)) return;
    items_.emplace(object);
    TORCH_CHECK_VALUE(items_->size() == length, name, " has ", items_->size(),
                      " items, but there are ", length, " tensors");
  }

  [[nodiscard]] bool is_list() const { return items_.has_value(); }
  handle operator[](int64_t i) const { return items_ ? (*items_)[i] : object_; }
  // Null for a number.
  [[nodiscard]] const Tensor* tensor(int64_t i) const {
    return items_ ? as_tensor((*items_)[i]) : shared_;
  }
  void look_ahead(int64_t i, bool reads_sizes) const {
    if (items_) bindings::look_ahead(*items_, i, reads_sizes);
  }

  const char* name;

 private:
  handle object_;
  const Tensor* shared_;
  std::optional<Items> items_;
};

// Comparing the two arrays as a whole would call memcmp().
bool same_sizes(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(a.sizes(), b.sizes(), [](int64_t x, int64_t y) { return x == y; });
}

[[gnu::noinline]] void check_broadcast(int operand, const Tensor& tensor, const Tensor& changed) {
  if (at::is_expandable_to(tensor.sizes(), changed.sizes())) return;
  throw OperandError{operand, c10::str("has shape ", tensor.sizes(),
                                       ", but goes with a tensor of shape ", changed.sizes())};
}

template <class Op>
class ListCall {
 public:
  static constexpr int kOperands = Op::kOperands;
  static constexpr bool kTakesNumbers = Op::has(multi_tensor::kOptional, kOperands - 1);
  using Arguments = std::array<Argument, kOperands>;  // the tensors to change come first

  ListCall(Arguments arguments, int64_t length) : arguments_(std::move(arguments)) {
    AddressSet seen(length);
    for (int64_t i = 0; i < length; ++i) {
      try {
        if (!take(i, length, seen)) left_over_.push_back(i);
      } catch (const OperandError& error) {
        TORCH_CHECK(false, arguments_[error.operand].name, "[", i, "] ", error.problem);
      }
    }
  }

  // `method` is Tensor's own in-place method of the same meaning.
  void run(Op op, const char* method, const py::dict& keywords) {
    // What ATen would refuse for its dtypes, it refuses on empty tensors too.
    for (const int64_t i : left_over_) call_aten(i, method, keywords, true);
    for (ListWork& work : works_) {
      if (kTakesNumbers && !arguments_.back().is_list() && !work.rows.empty())
        work.number = as_scalar(work, arguments_.back()[0], arguments_.back().name);
      work.begin_writes();
    }
    for (ListWork& work : works_) {
      work.write([&](const auto& backend) {
        if constexpr (kTakesNumbers) {
          op.number = work.number;
          const auto& numbers = work.numbers;
          op.numbers = numbers.empty()
                           ? nullptr
                           : multi_tensor::upload(backend, numbers,
                                                  work.template allocate<double>(numbers.size()));
        }
        apply(backend, op, work.rows);
      });
    }
    for (const int64_t i : left_over_) call_aten(i, method, keywords, false);
  }

 private:
  struct ListWork : Work {
    using Work::Work;
    std::vector<multi_tensor::Row<kOperands>> rows;
    Scalar number;
    std::vector<double> numbers;

    [[gnu::noinline]] void reserve(int64_t length) {
      rows.reserve(length);
      expect_writes(length);
    }
  };

  // False if the row is one for ATen.
  [[gnu::flatten]] bool take(int64_t i, int64_t length, AddressSet& seen) {
    Tensors<kOperands> tensors{};
    ListWork* work = read_row(i, tensors);
    if (work == nullptr) return false;
    const TensorFields changed(*tensors[0]);
    if (!seen.insert(changed.address(changed.dtype(), false))) return false;
    if (work->rows.empty()) work->reserve(length);
    auto& dtypes = work->append(work->rows, tensors, 1).dtype;
    if (Op::kMovesBits && size_of(dtypes[0]) == 2 && dtypes[0] == dtypes[kOperands - 1])
      std::ranges::fill(dtypes, DType::kBits16);
    work->will_write(*tensors[0]);
    if (tensors.back() == nullptr && arguments_.back().is_list()) add_number(*work, i);
    return true;
  }

  // Returns the work that can take the row, if any. An operand that is a number stays null.
  ListWork* read_row(int64_t i, Tensors<kOperands>& tensors) {
    ListWork* work = nullptr;
    bool usual = true;
#pragma GCC unroll 3
    for (int k = 0; k < kOperands; ++k) {
      arguments_[k].look_ahead(i, has_pairs_);
      const Tensor* tensor = arguments_[k].tensor(i);
      const bool optional = Op::has(multi_tensor::kOptional, k);
      if (tensor == nullptr) {
        if (!optional) OperandError::raise(k, "is not a tensor");
        continue;
      }
      usual &= !(grad_mode_ && tensor->requires_grad());
      if (optional && !arguments_[k].is_list() && tensor->dim() == 0) continue;
      tensors[k] = tensor;
      if (k == 0) work = works_.find(*tensor);
      usual &= work != nullptr && work->takes(*tensor);
      if (k > 0 && !same_sizes(*tensor, *tensors[0])) [[unlikely]] {
        check_broadcast(k, *tensor, *tensors[0]);
        usual = false;
      }
    }
    if (!usual && is_tracked(*tensors[0]) && tensors[0]->is_leaf()) {
      OperandError::raise(0, "is a leaf that requires grad: change it under torch.no_grad()");
    }
    // One tensor for all, unless it is a number, is a broadcast.
    return usual && (arguments_.back().is_list() || tensors.back() == nullptr) ? work : nullptr;
  }

  [[gnu::noinline]] void add_number(ListWork& work, int64_t i) const {
    work.numbers.resize(work.rows.size());
    work.numbers.back() = as_double(arguments_.back()[i]);
  }

  void call_aten(int64_t i, const char* method, const py::dict& keywords, bool on_empty) const {
    const auto item = [&](int k) {
      const Tensor* tensor = arguments_[k].tensor(i);
      if (!on_empty || tensor == nullptr)
        return py::reinterpret_borrow<py::object>(arguments_[k][i]);
      return py::cast(
          at::empty(k > 0 && tensor->dim() == 0 ? at::IntArrayRef{} : at::IntArrayRef(kNone),
                    tensor->options().layout(at::kStrided)));
    };
    py::tuple others(kOperands - 1);
    for (int k = 1; k < kOperands; ++k) others[k - 1] = item(k);
    item(0).attr(method)(*others, **keywords);
  }

  static constexpr int64_t kNone = 0;

  const Arguments arguments_;
  const bool has_pairs_ = std::ranges::count_if(arguments_, &Argument::is_list) > 1;
  const bool grad_mode_ = c10::GradMode::is_enabled();
  PerDevice<ListWork> works_;
  std::vector<int64_t> left_over_;
};

struct Named {
  handle object;
  const char* name;
};

template <class Op>
void run(const Op& op, const char* method, const py::dict& keywords, handle tensors,
         std::same_as<Named> auto... others) {
  const Items items(tensors, "tensors must be an iterable of tensors");
  ListCall<Op>({Argument(items.sequence(), "tensors", items.size()),
                Argument(others.object, others.name, items.size())...},
               items.size())
      .run(op, method, keywords);
}

template <class Op>
void define_unary(py::module_& module, const char* method) {
  define(module, c10::str("foreach_", method).c_str(),
         [method](handle tensors) { run(Op{}, method, {}, tensors); });
}

template <class Rule>
void define_binary(py::module_& module, const char* method) {
  define(module, c10::str("foreach_", method).c_str(), [method](handle tensors, handle other) {
    run(multi_tensor::Binary<Rule>{}, method, {}, tensors, Named{other, "other"});
  });
}

void define_addition(py::module_& module, const char* method, double sign) {
  define(module, c10::str("foreach_", method).c_str(),
         [method, sign](handle tensors, handle other, handle alpha) {
           run(multi_tensor::Binary<multi_tensor::Add>{{}, {sign * as_double(alpha)}}, method,
               py::dict(py::arg("alpha") = alpha), tensors, Named{other, "other"});
         });
}

}  // namespace

void bind_foreach(py::module_& module) {
  define_unary<multi_tensor::ClearSign>(module, "abs_");
  define_unary<multi_tensor::Unary<multi_tensor::Exp>>(module, "exp_");
  define_addition(module, "add_", 1);
  define_addition(module, "sub_", -1);
  define_binary<multi_tensor::Multiply>(module, "mul_");
  define_binary<multi_tensor::Divide>(module, "div_");
  define_binary<multi_tensor::Remainder>(module, "remainder_");
  define(module, "foreach_lerp_", [](handle tensors, handle ends, handle weight) {
    run(multi_tensor::Ternary<multi_tensor::Lerp>{}, "lerp_", {}, tensors, Named{ends, "ends"},
        Named{weight, "weight"});
  });
  define(module, "foreach_copy_", [](handle tensors, handle sources, handle non_blocking) {
    run(multi_tensor::Copy{}, "copy_", py::dict(py::arg("non_blocking") = non_blocking), tensors,
        Named{sources, "sources"});
  });
}

}  // namespace apex::bindings
