// The backward pass, for rows of any layout, for a dense matrix, and for short rows.
#include "loss/cross_entropy.h"
#include "reduce/short_rows.cuh"

namespace apex::loss {
namespace {

using reduce::kBatch;
using reduce::kBlockThreads;

template <class T, class Traversal>
struct GradientArguments {
  CrossEntropyBackward problem;
  Traversal traversal;
  RowGradient<T> unit{problem};
};

// All that turns a row's logits into their gradients, in one read of shared memory.
template <class T>
struct alignas(kPackBytes) RowTerms {
  static constexpr int kIgnored = std::numeric_limits<int>::min();

  // Places in the row count from its column `origin`.
  __device__ static RowTerms of(const CrossEntropyBackward& problem, int64_t row, int64_t origin) {
    const int64_t label = problem.labels[row];
    const int64_t place =
        min(max(label - origin, int64_t{-1}), int64_t{std::numeric_limits<int>::max()});
    return {Softmax<T>::given(problem.log_sum_exp<T>(row)), problem.upstream_of<T>(row),
            label == problem.ignore_index ? kIgnored : static_cast<int>(place)};
  }

  template <class S>
  __device__ uint4 gradients(const RowGradient<T>& weighted, const uint4& logits, int pack) const {
    constexpr int kLanes = reduce::Slice<S>::kLanes;
    if (label_place == kIgnored) return {};
    const RowGradient<T> gradient = weighted.times(upstream);
    const int label_lane = label_place - pack * kLanes;
    T values[kLanes];
    unpack<S, kLanes>(logits, values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = gradient(softmax(values[i]), i == label_lane);
    return apex::pack<S, kLanes>(values);
  }

  Softmax<T> softmax;
  T upstream;
  int label_place;
};

// A thread takes one batch. Packs follow the gradient's alignment, which the logits may not share.
template <class S, class T = MathOf<S>>
__global__ void __launch_bounds__(kBlockThreads)
    row_gradient_kernel(const __grid_constant__ GradientArguments<T, reduce::Split> arguments) {
  constexpr int kLanes = reduce::Slice<S>::kLanes;
  const CrossEntropyBackward& problem = arguments.problem;
  const reduce::Split& split = arguments.traversal;
  const reduce::Rows& rows = problem.logits;
  // Last rows first: the forward pass has left them in the L2 cache.
  const reduce::Place place(split, gridDim.x - 1 - blockIdx.x);
  S* out = static_cast<S*>(problem.dlogits) + place.row * rows.length;
  const reduce::Slice<S> slice(split, out, rows.length, place.slice);
  const S* in = rows.start<S>(place.row) + slice.column(0);
  out += slice.column(0);
  const auto pack_of = [&](int k) { return place.member + (k << split.team_shift); };
  await_prior_kernels();
  if (place.row >= rows.count) return;

  const auto terms = RowTerms<T>::of(problem, place.row, slice.column(0));
  const auto reads = [&](int k) {
    return terms.label_place != terms.kIgnored && slice.touches(pack_of(k));
  };
  uint4 bits[kBatch];
  if (reinterpret_cast<uintptr_t>(in) % kPackBytes == 0) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (reads(k)) bits[k] = reinterpret_cast<const uint4*>(in)[pack_of(k)];
    }
  } else {
    // Without a branch for each pack, or each would wait for the one before it.
#pragma unroll
    for (int k = 0; k < kBatch; ++k)
      bits[k] = load_straddling<uint4>(in, pack_of(k), reads(k) ? slice.lanes(pack_of(k)) : 0);
  }

  const RowGradient<T> weighted = arguments.unit.times(problem.weight<T>());
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const int pack = pack_of(k);
    if (!slice.touches(pack)) continue;
    store_lanes(out + pack * kLanes, terms.template gradients<S>(weighted, bits[k], pack),
                slice.lanes(pack));
  }
}

// A dense matrix as one stream, in blocks that pay no heed to where rows end.
template <class S>
struct Stream {
  static constexpr int kLanes = reduce::Slice<S>::kLanes;
  static constexpr int kBlockElements = kBatch * kBlockThreads * kLanes;

  explicit Stream(const reduce::Rows& rows)
      : elements(rows.count * rows.length),
        length(rows.length),
        reciprocal(ceil_div(int64_t{1} << 32, rows.length)),
        lead_rows(reduce::lead_rows_of(rows)) {}

  // Exact while place * length fits in 32 bits.
  [[nodiscard]] __device__ int row_at(unsigned place) const { return __umulhi(place, reciprocal); }

  int64_t elements;
  int length;
  uint32_t reciprocal;
  int lead_rows;
};

// Every access is a whole, aligned pack. Were a thread to work out both rows of a shared pack, its
// whole warp would take twice as long.
template <class S, class T = MathOf<S>>
__global__ void __launch_bounds__(kBlockThreads)
    dense_gradient_kernel(const __grid_constant__ GradientArguments<T, Stream<S>> arguments) {
  constexpr int kLanes = Stream<S>::kLanes;
  const CrossEntropyBackward& problem = arguments.problem;
  const Stream<S>& stream = arguments.traversal;
  const int64_t origin = int64_t{gridDim.x - 1 - blockIdx.x} * stream.kBlockElements;
  const int size = min(stream.elements - origin, int64_t{stream.kBlockElements});
  const auto* in = reinterpret_cast<const uint4*>(problem.logits.start<S>(0) + origin);
  S* const out = static_cast<S*>(problem.dlogits) + origin;
  const auto pack_of = [](int k) -> int { return threadIdx.x + k * kBlockThreads; };
  const int64_t first_row = origin / stream.length;
  const int first_column = origin - first_row * stream.length;
  await_prior_kernels();

  uint4 bits[kBatch];
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    if (pack_of(k) * kLanes < size) bits[k] = in[pack_of(k)];
  }
  const RowGradient<T> weighted = arguments.unit.times(problem.weight<T>());
  const int rows = stream.row_at(first_column + size - 1) + 1;
  RowTerms<T>* const terms = dynamic_shared<RowTerms<T>>();
  // A row's gradients in the pack that it shares with the one before it.
  auto* const heads = reinterpret_cast<uint4*>(terms + rows);
  // A block waits for its rows' terms, so a later one's go to the L2 cache now.
  if (const int64_t row = first_row - stream.lead_rows; threadIdx.x == 0 && row >= 0) {
    prefetch_range(problem.labels + row, rows * sizeof(int64_t));
    prefetch_range(&problem.log_sum_exp<T>(row), rows * sizeof(LogSumExp<T>));
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < rows; i += kBlockThreads) {
    const int start = i * stream.length - first_column;
    const int pack = static_cast<unsigned>(start) / kLanes;
    const bool shares = start > 0 && start % kLanes != 0;
    const uint4 logits = shares ? in[pack] : uint4{};
    const auto own = RowTerms<T>::of(problem, first_row + i, -start);
    terms[i] = own;
    if (shares) heads[i] = own.template gradients<S>(weighted, logits, pack);
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const int pack = pack_of(k);
    if (pack * kLanes >= size) break;
    const int row = stream.row_at(first_column + pack * kLanes);
    const int left_in_row = (row + 1) * stream.length - (first_column + pack * kLanes);
    uint4 result = RowTerms<T>(terms[row]).template gradients<S>(weighted, bits[k], pack);
    if (left_in_row < kLanes && row + 1 < rows)
      result = keep_lanes<S>(result, lanes_between<S>(0, left_in_row), heads[row + 1]);
    store_lanes(out + pack * kLanes, result, lanes_between<S>(0, size - pack * kLanes));
  }
}

// Turns staged rows into their gradients, a thread each.
template <class S, class Row, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kStagingThreads) staged_gradient_kernel(
    const __grid_constant__ GradientArguments<T, reduce::RowBlocks> arguments) {
  constexpr int kLanes = reduce::Slice<S>::kLanes;
  // Logits in registers give their softmax for less than it costs to read their log-sum-exp.
  constexpr bool kReadsSaved = !Row::kInRegisters;
  const CrossEntropyBackward& problem = arguments.problem;
  const reduce::RowBlocks& blocks = arguments.traversal;
  const int length = blocks.rows.length;
  await_prior_kernels();
  const RowGradient<T> weighted = arguments.unit.times(problem.weight<T>());
  const int64_t* const labels = blocks.stage_labels(problem.labels);
  struct Known {
    T upstream;
    LogSumExp<T> saved;
  };
  const reduce::Staged staged = blocks.visit<S, Row>(
      [&](int64_t index) {
        return Known{problem.upstream_of<T>(index),
                     kReadsSaved ? problem.log_sum_exp<T>(index) : LogSumExp<T>{}};
      },
      [&](int i, const Row& row, bool /*leads*/, const Known& known) {
        if (labels[i] == problem.ignore_index) return row.transform([](T) { return T{0}; });
        const RowGradient<T> gradient = weighted.times(known.upstream);
        const auto softmax = kReadsSaved ? Softmax<T>::given(known.saved) : Softmax<T>::of(row);
        // Writing the label's element twice is cheaper than asking of each whether it is the one.
        const bool is_class = static_cast<uint64_t>(labels[i]) < length;
        const int label = is_class ? labels[i] : 0;
        const T at_label = gradient(softmax(row[label]), is_class);
        row.transform([&](T logit) { return gradient(softmax(logit), false); });
        row.set(label, at_label);
      });
  __syncthreads();

  S* const out = static_cast<S*>(problem.dlogits) + blocks.first_row() * length;
  const int size = blocks.count() * length;
  staged.for_own_packs(reinterpret_cast<uint4*>(out), size / kLanes,
                       [](const uint4& pack, uint4& target) { target = pack; });
  if (const int i = size / kLanes * kLanes + threadIdx.x; i < size)
    out[i] = reinterpret_cast<const S*>(staged.packs)[i];
}

template <class S>
void write_by_rows(const Cuda& cuda, const CrossEntropyBackward& problem) {
  const reduce::Rows& logits = problem.logits;
  const reduce::Rows written{problem.dlogits, logits.dtype, logits.count, logits.length,
                             logits.length};
  reduce::Split split = reduce::Split::fitting(written);
  // Short rows get larger teams, whose stores cover up to a cache line (89% of the bandwidth
  // against 31% at 64 classes).
  constexpr int kLineShift = 3;
  const int row_shift = reduce::ceil_log2(split.packs(written));
  split.team_shift =
      std::max(split.team_shift, std::min({row_shift, row_shift / 2 + 1, kLineShift}));
  split.cut(written, split.packs(written));
  launch(cuda, row_gradient_kernel<S>, split.grid(logits.count), {problem, split});
}

template <class S>
void write_dense(const Cuda& cuda, const CrossEntropyBackward& problem) {
  const Stream<S> stream(problem.logits);
  const size_t most_rows = stream.kBlockElements / stream.length + 2;
  const size_t head_bytes = stream.length % stream.kLanes != 0 ? kPackBytes : 0;
  launch(cuda, dense_gradient_kernel<S>,
         {block_count(ceil_div(stream.elements, stream.kBlockElements)), kBlockThreads,
          most_rows * (sizeof(RowTerms<MathOf<S>>) + head_bytes)},
         {problem, stream});
}

template <class S, class Row>
void write_staged(const Cuda& cuda, const CrossEntropyBackward& problem) {
  const reduce::RowBlocks blocks(problem.logits);
  launch(cuda, staged_gradient_kernel<S, Row>, blocks.grid(/*stages_labels=*/true),
         {problem, blocks});
}

}  // namespace

void run(const Cuda& cuda, const CrossEntropyBackward& problem) {
  // Longer rows fill their blocks, and one that is ignored is worth leaving unread.
  constexpr int64_t kMaxDenseBytes = 32768;
  // Shorter ones share too many of their packs (88% against 94% at 47 classes, on an H200).
  constexpr int64_t kLeastDenseRaggedBytes = 128;
  const reduce::Rows& logits = problem.logits;
  if (logits.count == 0) return;
  dispatch_number(logits.dtype, [&]<class S>(Type<S>) {
    const int64_t bytes = logits.length * sizeof(S);
    if (logits.stride != logits.length || !reduce::are_aligned(logits) || bytes > kMaxDenseBytes)
      return write_by_rows<S>(cuda, problem);
    // Rows of 16 elements would start in too few banks (63% against 88%).
    if (bytes < reduce::kLeastBytesByPacks && logits.length != 16) {
      return reduce::dispatch_register_row<S>(
          logits.length, [&]<class Row>(Type<Row>) { write_staged<S, Row>(cuda, problem); });
    }
    if (bytes % kPackBytes != 0 && bytes < kLeastDenseRaggedBytes)
      return write_staged<S, reduce::ElementRow<S>>(cuda, problem);
    write_dense<S>(cuda, problem);
  });
}

}  // namespace apex::loss
