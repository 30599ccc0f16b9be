// multi_tensor_apply: runs an element-wise op over any number of tensors. The traversals
// (apply_cuda.cuh, apply_cpu.h) own chunks, alignment, tails and dtypes; an op owns the maths.
//
// An op derives from Elementwise<...>, and its operator()(Tile&) gets a few elements of one row:
//   Tile::Value            float, or double if an operand is fp64
//   tile.row, tile.dtype(k)  the row's position in the list, and how operand k is stored
//   tile.each(f)           calls f(operand 0, operand 1, ...) on each element, by reference
//   tile.fold(combine, f)  combines what f returns
//   tile.each_of<k...>(f)  calls f(the element's index in its row, operand k, ...)
//   tile.share_block_maximum<k>()  gives each element the largest operand k of its block
// An op that reduces names its Norm and returns Terms. Each op is listed in csrc/instances/.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <tuple>

#include "core/backend.h"
#include "core/reduce.h"
#include "type_shim.h"

namespace apex::multi_tensor {

// The dtypes of a row's operands, a byte each. Those that are not named are fp32.
enum class Signature : uint64_t {};

constexpr Signature signature(std::same_as<DType> auto... dtypes) {
  static_assert(sizeof...(dtypes) <= sizeof(Signature));
  uint64_t bytes = 0;
  int k = 0;
  ((bytes |= static_cast<uint64_t>(dtypes) << 8 * k++), ...);
  return Signature{bytes};
}

// The i-th tensor of each list: dense, and with their elements in the same order.
template <int N>
struct Row {
  void* data[N];
  int64_t numel;
  DType dtype[N];

  [[nodiscard]] Signature dtypes() const {
    return std::apply([](auto... each) { return signature(each...); }, std::to_array(dtype));
  }

  [[nodiscard]] DType math_dtype() const {
    uint8_t bits = 0;  // fp64 has one of its own
    for (const DType each : dtype) bits |= static_cast<uint8_t>(each);
    return bits >= static_cast<uint8_t>(DType::kFloat64) ? DType::kFloat64 : DType::kFloat32;
  }

  template <class... K>
  [[nodiscard]] Row<sizeof...(K)> operands(K... k) const {
    return {{data[k]...}, numel, {dtype[k]...}};
  }
};

template <int N>
bool has_fp64(std::span<const Row<N>> rows) {
  return std::ranges::any_of(rows,
                             [](const Row<N>& row) { return row.math_dtype() == DType::kFloat64; });
}

enum Access : uint8_t {
  kRead = 1,
  kWrite = 2,
  kOptional = 4,        // may be absent
  kBytes = 8,           // is Bits8
  kPerBlock = 16,       // is one bf16 for each kBlockSize elements, all of which see it
  kUnused = kOptional,  // neither read nor written, and so known to be absent
  kUpdate = kRead | kWrite,
  kOptionalRead = kOptional | kRead,
  kOptionalWrite = kOptional | kWrite,
  kOptionalUpdate = kOptional | kUpdate,
};

constexpr Access operator|(Access a, Access b) { return static_cast<Access>(int{a} | int{b}); }

// kPerBlock operands come last, and all point to one array: [blocks][those operands].
inline constexpr int kBlockSize = 32;

APEX_HD constexpr DType dtype_of(Signature types, int operand) {
  const auto named = static_cast<DType>(static_cast<uint64_t>(types) >> 8 * operand & 0xff);
  return named == DType::kAbsent ? DType::kFloat32 : named;
}

constexpr int widest(Signature types, int operands) {
  int bytes = 0;
  for (int k = 0; k < operands; ++k) bytes = std::max(bytes, size_of(dtype_of(types, k)));
  return bytes;
}

template <Signature...>
struct Signatures {};

inline constexpr DType kF32 = DType::kFloat32;
inline constexpr DType kF16 = DType::kFloat16;
inline constexpr DType kBF16 = DType::kBFloat16;
inline constexpr DType kBits16 = DType::kBits16;

// The usual pairs, in either order, of an op that converts as it goes.
template <Signature... kMore>
using Casts = Signatures<signature(kF32, kF32), signature(kF32, kF16), signature(kF32, kBF16),
                         signature(kF16, kF16), signature(kF16, kF32), signature(kBF16, kBF16),
                         signature(kBF16, kF32), kMore...>;

template <Access... kAccess>
struct Elementwise {
  static constexpr int kOperands = sizeof...(kAccess);
  static constexpr int kTerms = 0;  // how many norms the op measures
  // Per GPU thread. Ops that read few operands need more to keep enough bytes in flight.
  static constexpr int kElements = 4;
  // Per launch. An op on single tensors says 1, and its launch is cheaper for the small table.
  static constexpr int kMaxRows = std::numeric_limits<int>::max();
  static constexpr bool kBackwards = false;  // the order in which the GPU takes the chunks
  static constexpr int kMinBlocks =
      0;  // per multiprocessor, if an op would take too many registers
  static constexpr bool kTakesFp64 = true;
  static constexpr bool kStrided = false;     // see strided.h
  static constexpr bool kMovesBits = false;   // so that one 16-bit dtype throughout may be kBits16
  static constexpr bool kSinglePass = false;  // it calls each() once, and last
  static constexpr unsigned kSinglePassLacks = 0;  // or does so if these operands are absent
  // The dtype combinations that get vector accesses on the GPU. All others work too.
  using FastTypes = Signatures<signature(kF32), signature(kF16), signature(kBF16)>;

  APEX_HD static constexpr bool has(Access access, int operand) {
    int k = 0;
    return ((k++ == operand && (kAccess & access) != 0) || ...);
  }

  APEX_HD static constexpr bool any_has(Access access) { return ((kAccess & access) || ...); }

  // How many operands before `end` have the access.
  APEX_HD static constexpr int count(Access access, int end = kOperands) {
    int k = 0;
    int total = 0;
    ((total += k++ < end && (kAccess & access) != 0), ...);
    return total;
  }

  // A skipped row is neither read nor written.
  template <class T>
  [[nodiscard]] APEX_HD bool skips(int /*row*/) const {
    return false;
  }
};

template <class Op>
using Rows = std::span<const Row<Op::kOperands>>;

template <class Op, Signature kTypes>
bool has_types(const Row<Op::kOperands>& row) {
  for (int k = 0; k < Op::kOperands; ++k) {
    const bool is_absent = Op::has(kOptional, k) && row.dtype[k] == DType::kAbsent;
    if (!is_absent && row.dtype[k] != dtype_of(kTypes, k)) return false;
  }
  return true;
}

struct L2Norm {
  using Combine = Sum;
  template <class T>
  APEX_HD static T term(T value) {
    return value * value;
  }
  APEX_HD static double finish(double total) { return std::sqrt(total); }
};

struct MaxNorm {
  using Combine = Max;
  template <class T>
  APEX_HD static T term(T value) {
    return std::abs(value);
  }
  APEX_HD static double finish(double total) { return total; }
};

struct Total {
  using Combine = Sum;
  APEX_HD static double finish(double total) { return total; }
};

// The base of an op that sums a term over two tensors.
struct PairTotal : Elementwise<kRead, kRead> {
  using Norm = Total;
  static constexpr int kTerms = 1;
  static constexpr int kElements = 32;
  static constexpr int kMaxRows = 1;
  static constexpr bool kBackwards = true;  // ends where a backward pass starts
  using FastTypes = Signatures<signature(kF32), signature(kF16, kF16), signature(kBF16, kBF16),
                               signature(kF16, kF32), signature(kBF16, kF32)>;
};

template <class T, int kCount>
struct Terms {
  T values[kCount];
};

template <class Norm>
struct CombineTerms {
  template <class T, class U, int kCount>
  APEX_HD Terms<T, kCount> operator()(Terms<T, kCount> a, const Terms<U, kCount>& b) const {
    for (int k = 0; k < kCount; ++k) {
      a.values[k] = typename Norm::Combine{}(a.values[k], static_cast<T>(b.values[k]));
    }
    return a;
  }
};

// A chunk is the unit of work and of partial results: one GPU block, or one item for a CPU thread.
inline constexpr int kBlockThreads = 128;  // 1-2% ahead of 256 on models of many small tensors

template <class Op, class Backend>
inline constexpr int64_t kChunkSize =
    std::same_as<Backend, Cuda> ? (kBlockThreads * Op::kElements) : 16384;

// An empty tensor has one chunk too, which gives it a norm like any other.
template <class Op, class Backend>
APEX_HD int64_t chunk_count(int64_t numel) {
  return numel == 0 ? 1 : ceil_div(numel, kChunkSize<Op, Backend>);
}

struct Segment {
  int64_t begin;
  int64_t end;
};

// Where the norms go. Each pointer may be null.
struct NormOutputs {
  void* per_row = nullptr;  // [rows][terms]
  DType per_row_dtype = DType::kFloat64;
  void* total = nullptr;  // [terms]
  DType total_dtype = DType::kFloat64;
  int32_t* overflow = nullptr;
  double factor = 1;  // of every result
};

// One partial result per chunk, summed in a fixed order afterwards: reruns are bitwise equal.
template <class Op>
struct Reduction {
  Reduction() = default;

  template <class Backend>
  Reduction(const Backend& backend, Rows<Op> list, const NormOutputs& destination)
      : outputs(destination), rows(static_cast<int>(list.size())) {
    for (const auto& row : list) chunks += chunk_count<Op, Backend>(row.numel);
    partials = backend.scratch.template allocate<Terms<double, Op::kTerms>>(chunks);
    segments = backend.scratch.template allocate<Segment>(rows);
  }

  // The finish is a list of independent jobs: the total first, if wanted, and then each row.
  [[nodiscard]] APEX_HD int first_job() const { return outputs.total != nullptr ? -1 : 0; }
  [[nodiscard]] APEX_HD int end_job() const { return outputs.per_row != nullptr ? rows : 0; }
  [[nodiscard]] APEX_HD Segment segment(int job) const {
    return job < 0 ? Segment{0, chunks} : segments[job];
  }

  APEX_HD void publish(int job, const Terms<double, Op::kTerms>& terms) const {
    for (int k = 0; k < Op::kTerms; ++k) {
      const double norm = Op::Norm::finish(terms.values[k]) * outputs.factor;
      if (job < 0) {
        store_element(outputs.total, outputs.total_dtype, k, norm);
      } else {
        store_element(outputs.per_row, outputs.per_row_dtype, job * Op::kTerms + k, norm);
      }
      if (outputs.overflow != nullptr && !is_finite(norm)) raise_flag(outputs.overflow);
    }
  }

  NormOutputs outputs;
  Terms<double, Op::kTerms>* partials = nullptr;
  Segment* segments = nullptr;  // each row's partials
  int64_t chunks = 0;
  int rows = 0;
};

template <class Op>
  requires(Op::kTerms == 0)
struct Reduction<Op> {};

template <class Op>
void apply(const Cpu& cpu, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction = {});
template <class Op>
void apply(const Cuda& cuda, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction = {});

// The sizes of a kernel argument. Launching the largest takes the host three times as long.
inline constexpr size_t kSmallLaunchBytes = 4096;
inline constexpr size_t kLargeLaunchBytes = 32764;  // the limit since CUDA 12.1

// Calls task(0) ... task(count - 1) on the device, for scalar work such as step counts. The task
// is the kernel's argument.
template <class Task>
void run_each(const Cpu& /*cpu*/, const Task& task, int count) {
  for (int i = 0; i < count; ++i) task(i);
}
template <class Task>
void run_each(const Cuda& cuda, const Task& task, int count);

}  // namespace apex::multi_tensor
