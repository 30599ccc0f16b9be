// Turns tensors into the engine's rows, with every check made before anything is written.
#pragma once

#include <array>
#include <bit>
#include <deque>
#include <string>

#include "bindings/tensor_fields.h"
#include "multi_tensor/apply.h"

namespace apex::bindings {

// Thrown with an operand's position. The caller knows what to call the tensor.
struct OperandError : std::exception {
  OperandError(int operand, std::string problem) : operand(operand), problem(std::move(problem)) {}
  [[noreturn, gnu::noinline]] static void raise(int operand, const char* problem) {
    throw OperandError(operand, problem);
  }
  [[nodiscard]] const char* what() const noexcept override { return problem.c_str(); }

  int operand;
  std::string problem;
};

template <size_t N>
using Tensors = std::array<const at::Tensor*, N>;
template <size_t N>
using RowList = std::vector<multi_tensor::Row<static_cast<int>(N)>>;

// One device's share of a multi-tensor call.
class Work : public Executor {
 public:
  using Executor::Executor;

  // `written` has a bit per operand; null operands are absent. Tensors whose elements do not line
  // up in memory with the first written one's are replaced by copies that do, until write() ends.
  // `codes` marks int8 moments, whose blocks follow their own memory: the others line up with them.
  template <size_t N>
  multi_tensor::Row<N> row(const Tensors<N>& tensors, unsigned written, unsigned codes = 0) {
    multi_tensor::Row<N> result{};
    fill<N>(result, tensors, written, codes);
    return result;
  }

  // The same, in place: copying a row just after it was written stalls for as long as filling it.
  template <size_t N>
  multi_tensor::Row<N>& append(RowList<N>& rows, const Tensors<N>& tensors, unsigned written,
                               unsigned codes = 0) {
    fill<N>(rows.emplace_back(), tensors, written, codes);
    return rows.back();
  }

  // Whether row() accepts a tensor of this kind.
  [[nodiscard]] bool takes(const at::Tensor& tensor) const {
    const TensorFields fields(tensor);
    return fields.is_dense_on(device()) && fields.dtype() != DType::kAbsent;
  }

  // Has autograd see the tensor as changed in place, once begin_writes() is called.
  void will_write(const at::Tensor& tensor) { changing_.push_back(tensor.unsafeGetTensorImpl()); }
  void expect_writes(size_t count) { changing_.reserve(count); }
  void begin_writes();

  // Calls body(backend) with the bookkeeping that writing needs around it.
  template <class Body>
  void write(Body body) {
    begin_writes();
    run(body);
    write_back();
  }

  // Of a tensor that a kernel writes, or null unless it is `count` contiguous elements here.
  [[nodiscard]] void* array(const at::Tensor& tensor, DType dtype, int64_t count) const {
    const TensorFields fields(tensor);
    const bool fits = fields.is_dense_on(device()) && fields.dtype() == dtype &&
                      fields.numel() == count && fields.is_contiguous() && fields.has_memory();
    return fits ? fields.address(dtype, true) : nullptr;
  }

  // Those of a row with 8-bit moments.
  [[nodiscard]] BFloat16* scales(const at::Tensor& tensor, int64_t blocks) const {
    void* const data = array(tensor, DType::kBFloat16, 2 * blocks);
    TORCH_CHECK(data != nullptr || blocks == 0,
                "state 'scales' does not go with its 8-bit moments");
    return static_cast<BFloat16*>(data);
  }

  // The address of a one-element tensor that a kernel writes.
  template <class T>
  T* one(const at::Tensor& tensor, const char* name) const {
    constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;
    TORCH_CHECK(tensor.scalar_type() == kType && tensor.numel() == 1 && tensor.device() == device(),
                name, " must be one ", kType, " on ", device(), ", but is ", tensor.sizes(), " of ",
                tensor.scalar_type(), " on ", tensor.device());
    return tensor.mutable_data_ptr<T>();
  }

 private:
  // `row` must be zeroed.
  template <size_t N>
  void fill(multi_tensor::Row<N>& row, const Tensors<N>& tensors, unsigned written,
            unsigned codes) {
    const at::Tensor& lead =
        *tensors[written == 0 ? 0 : std::countr_zero(codes != 0 ? codes : written)];
    const int64_t numel = row.numel = TensorFields(lead).numel();
    const c10::Device here = device();
    bool contiguous = true;
#pragma GCC unroll 8
    for (int k = 0; k < static_cast<int>(N); ++k) {
      if (tensors[k] == nullptr) continue;
      const TensorFields tensor(*tensors[k]);
      const DType dtype = (codes >> k & 1) != 0 ? DType::kBits8 : tensor.dtype();
      if (!tensor.is_dense_on(here) || dtype == DType::kAbsent || tensor.numel() != numel ||
          !tensor.has_memory()) [[unlikely]] {
        refuse(k, *tensors[k], lead);
      }
      contiguous &= tensor.is_contiguous();
      row.data[k] = tensor.address(dtype, (written >> k & 1) != 0);
      row.dtype[k] = dtype;
    }
    if (!contiguous) [[unlikely]]
      line_up(Tensors<N>(tensors), written, lead, row.data);
  }

  [[noreturn]] void refuse(int operand, const at::Tensor& tensor, const at::Tensor& lead) const;
  [[nodiscard]] std::string explain(const at::Tensor& tensor, const at::Tensor& lead) const;
  void write_back();
  void line_up(std::span<const at::Tensor* const> tensors, unsigned written, const at::Tensor& lead,
               void** data);

  struct Staged {
    at::Tensor original;
    at::Tensor copy;
  };

  std::vector<Staged> staged_;
  std::vector<c10::TensorImpl*> changing_;
};

// Work of type W for each device that a call meets, in order of appearance.
template <class W>
class PerDevice : public std::deque<W> {
 public:
  // Null if no kernel can reach the tensor.
  W* find(const at::Tensor& tensor) {
    if (is_with_last(tensor)) [[likely]]
      return last_;
    if (TensorFields(tensor).is_wrapper_or_sparse()) return nullptr;
    return tensor.is_cuda() || tensor.is_cpu() ? &on(tensor.device()) : nullptr;
  }

  W& of(const at::Tensor& tensor) { return is_with_last(tensor) ? *last_ : on(tensor.device()); }

 private:
  [[nodiscard]] bool is_with_last(const at::Tensor& tensor) const {
    return last_ != nullptr && TensorFields(tensor).is_dense_on(last_->device());
  }

  [[gnu::noinline]] W& on(c10::Device device) {
    const auto found = std::ranges::find(*this, device, &W::device);
    last_ = found != this->end() ? &*found : &this->emplace_back(device);
    return *last_;
  }

  W* last_ = nullptr;
};

// The p-norm of each device's own p-norm, on the first device.
at::Tensor combine_norms(at::TensorList norms, double p);

// Finds tensors that start at the same address, in a few nanoseconds each.
class AddressSet {
 public:
  // A sparse table, since each collision is a branch that no CPU can predict.
  explicit AddressSet(size_t capacity) : slots_(std::bit_ceil(4 * capacity + 1)) {}

  // False if the address was there already. Null, as of an empty tensor, is always new.
  bool insert(const void* address) {
    const uint64_t spread = reinterpret_cast<uintptr_t>(address) * kGolden;
    for (uint64_t i = (spread ^ spread >> 32) * kGolden >> 32;; ++i) {
      const void*& slot = slots_[i & (slots_.size() - 1)];
      if (slot == nullptr) [[likely]] {
        slot = address;
        return true;
      }
      if (slot == address) return false;
    }
  }

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

  std::vector<const void*> slots_;
};

// Drops repeats, so that a gradient which two params share is scaled once.
template <int N>
void drop_repeats(std::vector<multi_tensor::Row<N>>& rows) {
  AddressSet seen(rows.size());
  std::erase_if(rows, [&](const auto& row) { return !seen.insert(row.data[0]); });
}

}  // namespace apex::bindings
