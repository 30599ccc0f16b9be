// Turns tensors into the engine's rows, with every check made before anything is written.
#pragma once

#include <array>
#include <bit>
#include <deque>
#include <string>

#include "bindings/executor.h"
#include "multi_tensor/apply.h"

namespace apex::bindings {

// Thrown with an operand's position. The caller knows what to call the tensor.
struct OperandError : std::exception {
  OperandError(int operand, std::string problem) : operand(operand), problem(std::move(problem)) {}
  [[nodiscard]] const char* what() const noexcept override { return problem.c_str(); }

  int operand;
  std::string problem;
};

// In a file as large as torch's headers make it, GCC stops inlining even these.
namespace inlined {
[[gnu::always_inline, gnu::flatten]] inline c10::Device device(const at::Tensor& tensor) {
  return tensor.device();
}
[[gnu::always_inline, gnu::flatten]] inline bool is_contiguous(const at::Tensor& tensor) {
  return tensor.is_contiguous();
}
}  // namespace inlined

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
  [[gnu::always_inline]] multi_tensor::Row<N>& append(RowList<N>& rows, const Tensors<N>& tensors,
                                                      unsigned written, unsigned codes = 0) {
    fill<N>(rows.emplace_back(), tensors, written, codes);
    return rows.back();
  }

  // Whether row() accepts a tensor of this kind.
  static bool takes(const at::Tensor& tensor) {
    return !tensor.key_set().has_any(kUnsupportedKeys) &&
           to_dtype(tensor.scalar_type()) != DType::kAbsent &&
           (tensor.is_cuda() || tensor.is_cpu());
  }

  // Runs an op on single tensors, whose results are new and dense.
  template <class Op>
  void apply_one(const Op& op, const Tensors<Op::kOperands>& tensors) {
    unsigned written = 0;
    for (int k = 0; k < Op::kOperands; ++k) {
      if (Op::has(multi_tensor::kWrite, k) && tensors[k] != nullptr) written |= 1U << k;
    }
    const std::array rows{row(tensors, written)};
    run([&](const auto& backend) { apply(backend, op, rows); });
  }

  // Writes `factor` times the op's sum over two tensors to a new one.
  template <std::derived_from<multi_tensor::PairTotal> Op>
  void total(const Op& op, const at::Tensor& x, const at::Tensor& y, const at::Tensor& result,
             double factor = 1) {
    const std::array rows{row(std::array{&x, &y}, 0)};
    const multi_tensor::NormOutputs outputs{.total = result.mutable_data_ptr(),
                                            .total_dtype = to_dtype(result.scalar_type()),
                                            .factor = factor};
    run([&](const auto& backend) { apply(backend, op, rows, {backend, rows, outputs}); });
  }

  // data_ptr() without its virtual calls, for a dense tensor. Null if there are no elements.
  [[gnu::always_inline]] static void* address(const at::Tensor& tensor, bool written) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (impl.numel() == 0) return nullptr;
    const c10::Storage& storage = impl.unsafe_storage();
    void* base = written ? storage.mutable_data() : const_cast<void*>(storage.data());
    return static_cast<char*>(base) + impl.storage_offset() * impl.dtype().itemsize();
  }

  // Has autograd see the tensor as changed in place, once begin_writes() is called.
  void will_write(const at::Tensor& tensor) {
    c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
    changing_.push_back(impl);
  }
  void expect_writes(size_t count) { changing_.reserve(count); }
  void begin_writes();

  // Calls body(backend) with the bookkeeping that writing needs around it.
  template <class Body>
  void write(Body body) {
    begin_writes();
    run(body);
    write_back();
  }

  // Those of a row with 8-bit moments.
  BFloat16* scales(const at::Tensor& tensor, int64_t blocks) const {
    TORCH_CHECK(tensor.scalar_type() == at::kBFloat16 && tensor.numel() == 2 * blocks &&
                    tensor.is_contiguous() && tensor.device() == device(),
                "state 'scales' does not go with its 8-bit moments");
    return static_cast<BFloat16*>(address(tensor, true));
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
  static constexpr c10::DispatchKeySet kUnsupportedKeys{
      c10::DispatchKey::Sparse,           c10::DispatchKey::SparseCsr,
      c10::DispatchKey::MkldnnCPU,        c10::DispatchKey::NestedTensor,
      c10::DispatchKey::Python,           c10::DispatchKey::Negative,
      c10::DispatchKey::ZeroTensor,       c10::DispatchKey::Functionalize,
      c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper};

  // Sharding wrappers shrink a storage to nothing and leave its tensors' sizes as they were.
  [[gnu::always_inline]] static bool has_memory(const c10::TensorImpl& tensor) {
    return tensor.numel() == 0 || tensor.unsafe_storage().nbytes() > 0;
  }

  // `row` must be zeroed.
  template <size_t N>
  [[gnu::always_inline]] void fill(multi_tensor::Row<N>& row, const Tensors<N>& tensors,
                                   unsigned written, unsigned codes) {
    const at::Tensor& lead =
        *tensors[written == 0 ? 0 : std::countr_zero(codes != 0 ? codes : written)];
    const int64_t numel = row.numel = lead.numel();
    bool contiguous = true;
#pragma GCC unroll 8
    for (int k = 0; k < static_cast<int>(N); ++k) {
      if (tensors[k] == nullptr) continue;
      const c10::TensorImpl& tensor = *tensors[k]->unsafeGetTensorImpl();
      const DType dtype =
          (codes >> k & 1) != 0 ? DType::kBits8 : to_dtype(tensors[k]->scalar_type());
      if (tensor.key_set().has_any(kUnsupportedKeys) || dtype == DType::kAbsent ||
          inlined::device(*tensors[k]) != device() || tensor.numel() != numel ||
          !has_memory(tensor)) [[unlikely]] {
        refuse(k, *tensors[k], lead);
      }
      contiguous &= inlined::is_contiguous(*tensors[k]);
      row.data[k] = address(*tensors[k], (written >> k & 1) != 0);
      row.dtype[k] = dtype;
    }
    if (!contiguous) line_up(tensors, written, lead, row.data);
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
  W& on(c10::Device device) {
    if (!this->empty() && this->front().device() == device) [[likely]]
      return this->front();
    for (W& work : *this) {
      if (work.device() == device) return work;
    }
    return this->emplace_back(device);
  }
};

// The p-norm of each device's own p-norm, on the first device.
at::Tensor combine_norms(at::TensorList norms, double p);

// Finds tensors that start at the same address, in a few nanoseconds each.
class AddressSet {
 public:
  explicit AddressSet(size_t capacity) : filter_(std::bit_ceil(capacity + 2)) {
    addresses_.reserve(capacity);
  }

  // False if the address was there already. Null, as of an empty tensor, is always new.
  bool insert(const void* address) {
    // A Bloom filter, since probing a hash table is a branch that no CPU can predict.
    const uint64_t spread = reinterpret_cast<uintptr_t>(address) * kGolden;
    const uint64_t hash = (spread ^ spread >> 32) * kGolden;
    const auto bit = [&](int shift) { return uint64_t{1} << (hash >> shift & 63); };
    const uint64_t bits = bit(58) | bit(52) | bit(46);
    uint64_t& word = filter_[hash >> 20 & (filter_.size() - 1)];
    if ((word & bits) == bits) [[unlikely]] {
      if (address == nullptr) return true;
      if (std::ranges::find(addresses_, address) != addresses_.end()) return false;
    }
    word |= bits;
    addresses_.push_back(address);
    return true;
  }

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

  std::vector<uint64_t> filter_;
  std::vector<const void*> addresses_;
};

// Drops repeats, so that a gradient which two params share is scaled once.
template <int N>
void drop_repeats(std::vector<multi_tensor::Row<N>>& rows) {
  AddressSet seen(rows.size());
  std::erase_if(rows, [&](const auto& row) { return !seen.insert(row.data[0]); });
}

}  // namespace apex::bindings
