// The `tensor_lists` argument of an amp_C function: equally long lists, on one device.
#pragma once

#include "bindings/lookahead.h"
#include "bindings/work.h"

namespace apex::bindings {

class TensorLists : public Work {
 public:
  static constexpr int kNoList = -1;

  // Empty lists run on the flag's device.
  TensorLists(py::handle lists, const at::Tensor& flag, int fewest, int most)
      : TensorLists(unpack(lists, fewest, most), flag) {}
  TensorLists(py::handle lists, const at::Tensor& flag, int count)
      : TensorLists(lists, flag, count, count) {}

  [[nodiscard]] int count() const { return static_cast<int>(lists_.size()); }
  [[nodiscard]] int64_t length() const { return lists_[0].size(); }

  [[nodiscard]] int32_t* flag() const { return one<int32_t>(flag_, "noop_flag"); }

  // Operand k of each row comes from list `sources[k]`. `written` has a bit per operand.
  template <size_t N>
  std::vector<multi_tensor::Row<N>> rows(const std::array<int, N>& sources, unsigned written) {
    std::vector<multi_tensor::Row<N>> result;
    result.reserve(length());
    expect_writes(length() * std::popcount(written % (1U << N)));
    int64_t i = 0;
    try {
      for (; i < length(); ++i) add_row(result, sources, written, i);
    } catch (const OperandError& error) {
      TORCH_CHECK(false, "tensor_lists[", sources[error.operand], "][", i, "] ", error.problem);
    }
    return result;
  }

 private:
  TensorLists(std::vector<Items> lists, const at::Tensor& flag)
      : Work(first_device(lists[0], flag)), lists_(std::move(lists)), flag_(flag) {}

  template <size_t N>
  [[gnu::flatten]] void add_row(RowList<N>& rows, const std::array<int, N>& sources,
                                unsigned written, int64_t i) {
    Tensors<N> tensors{};
#pragma GCC unroll 8
    for (int k = 0; k < static_cast<int>(N); ++k) {
      if (sources[k] == kNoList) continue;
      const Items& list = lists_[sources[k]];
      look_ahead(list, i);
      tensors[k] = as_tensor(list[i]);
      if (tensors[k] == nullptr) OperandError::raise(k, "is not a tensor");
      if ((written >> k & 1) != 0) will_write(*tensors[k]);
    }
    append(rows, tensors, written);
  }

  static std::vector<Items> unpack(py::handle lists, int fewest, int most) {
    constexpr const char* kError = "tensor_lists must be a list of lists of tensors";
    const Items outer(lists, kError);
    TORCH_CHECK(outer.size() >= fewest && outer.size() <= most, "tensor_lists must hold ", fewest,
                most > fewest ? c10::str(" or ", most) : "", " lists, but holds ", outer.size());
    std::vector<Items> result;
    for (int64_t k = 0; k < outer.size(); ++k) {
      result.emplace_back(outer[k], kError);
      TORCH_CHECK(result[k].size() == result[0].size(), "tensor_lists[", k, "] has ",
                  result[k].size(), " tensors, but tensor_lists[0] has ", result[0].size());
    }
    return result;
  }

  static c10::Device first_device(const Items& list, const at::Tensor& flag) {
    const at::Tensor* first = list.size() > 0 ? as_tensor(list[0]) : nullptr;
    return first != nullptr ? first->device() : flag.device();
  }

  const std::vector<Items> lists_;
  const at::Tensor& flag_;
};

}  // namespace apex::bindings
