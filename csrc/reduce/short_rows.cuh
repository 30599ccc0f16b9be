// The traversal of rows.h for rows of a few packs, too few to share among threads. A block
// copies neighbouring rows to shared memory as one, and then a thread or a few take a row.
#pragma once

#include "core/async_copy.cuh"
#include "core/banks.h"
#include "reduce/split.cuh"

namespace apex::reduce {

inline constexpr int kStagedPacks = kBatch * kBlockThreads;
// Longer rows do better unstaged (77% against 43% for the loss over 255 fp32 classes, on an H200).
inline constexpr int kMaxShortBytes = 640;
inline constexpr int kMaxRowsPerThread = 4;

// More lose in their teams' reductions what they gain (91% against 86% at 100 classes).
inline constexpr int kReducingThreads = 72;

inline bool are_whole_packs(const Rows& rows) {
  return rows.length * size_of(rows.dtype) % kPackBytes == 0;
}

inline bool are_aligned(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % kPackBytes == 0;
}

// Rows of whole packs that are not aligned would meet in a few banks of shared memory.
inline bool are_short(const Rows& rows) {
  return rows.stride == rows.length && rows.length > 0 &&
         rows.length * size_of(rows.dtype) <= kMaxShortBytes &&
         (!are_whole_packs(rows) || are_aligned(rows));
}

// A block's rows in shared memory. Where each is an even number of packs, the packs of a cache line
// trade places, or neighbouring rows would start in the same banks.
struct Staged {
  [[nodiscard]] __device__ uint4& pack(int index) const {
    return packs[index ^ (index >> 3 & shuffle_mask)];
  }

  // Calls body(pack, offset) on those of the first `count` whose index is threadIdx.x + offset.
  template <class Body>
  __device__ void for_own_packs(int count, Body body) const {
    uint4* const first = &pack(threadIdx.x);
#pragma unroll
    for (int offset = 0; offset < kStagedPacks; offset += kBlockThreads) {
      if (offset < count - static_cast<int>(threadIdx.x)) body(first + offset, offset);
    }
  }

  uint4* packs;
  int shuffle_mask;
};

// A thread's part of a staged row, which it reads by packs if it is kWhole ones.
template <class S, bool kWhole>
struct SharedRun {
  using T = MathOf<S>;
  static constexpr int kStep = kWhole ? Slice<S>::kLanes : 1;

  [[nodiscard]] __device__ SharedRun padded(T /*filler*/) const { return *this; }

  template <class Result, class Combine, class Term>
  __device__ Result fold(Result total, Combine combine, Term term) const {
    each([&](S*, T(&values)[kStep], int i) {
#pragma unroll
      for (int k = 0; k < kStep; ++k) total = combine(total, term(values[k], i + k));
    });
    return total;
  }

  // Replaces each element by term(value, lane).
  template <class Term>
  __device__ void transform(Term term) const {
    each([&](S* address, T(&values)[kStep], int i) {
#pragma unroll
      for (int k = 0; k < kStep; ++k) values[k] = term(values[k], i + k);
      store_pack<kStep>(address, values);
    });
  }

  // `lane` may lie beyond the run, in its row.
  __device__ T operator[](unsigned lane) const {
    return widen(address_of(lane / kStep)[lane % kStep]);
  }

  [[nodiscard]] __device__ S* address_of(int step) const {
    return kWhole ? reinterpret_cast<S*>(&staged.pack(origin + step))
                  : reinterpret_cast<S*>(staged.packs) + origin + step;
  }

  template <class Body>
  __device__ void each(Body body) const {
#pragma unroll kWhole ? 1 : 4
    for (int step = 0; step < steps; ++step) {
      S* const address = address_of(step);
      T values[kStep];
      load_pack<kStep>(address, values);
      body(address, values, step * kStep);
    }
  }

  Staged staged;
  int origin;  // in steps
  int steps;
  int first;
};

// What a kernel on staged rows is compiled for.
template <bool kHasTeams, bool kIsWhole>
struct ShortForm {
  static constexpr bool kTeams = kHasTeams;
  static constexpr bool kWhole = kIsWhole;
};

// A block's rows. Their number is a multiple of 8, so all blocks' rows are aligned alike.
struct RowBlocks {
  // Teams are the smallest that keep `busy_threads` at work.
  RowBlocks(const Rows& rows, int busy_threads) : rows(rows) {
    const int bytes = rows.length * size_of(rows.dtype);
    const int fitting = (kStagedPacks - (are_aligned(rows) ? 0 : 1)) * kPackBytes / bytes / 8 * 8;
    team_shift = ceil_log2(ceil_div(busy_threads, fitting));
    block_rows = std::min(
        fitting, team_shift > 0 ? kBlockThreads >> team_shift : kMaxRowsPerThread * kBlockThreads);
    constexpr int kOtherBytes = 16;  // a row's label and statistic, at most
    lead_rows = kLeadBytes / (bytes + kOtherBytes);
    shuffle_mask = bytes % (2 * kPackBytes) == 0 ? 7 : 0;
    span = are_whole_packs(rows) ? bytes / kPackBytes : span_clear_of_conflicts();
  }

  // Calls body(ShortForm).
  template <class Body>
  void dispatch(Body body) const {
    if (are_whole_packs(rows)) {
      team_shift > 0 ? body(ShortForm<true, true>{}) : body(ShortForm<false, true>{});
    } else {
      team_shift > 0 ? body(ShortForm<true, false>{}) : body(ShortForm<false, false>{});
    }
  }

  [[nodiscard]] Grid grid() const {
    return {block_count(ceil_div(rows.count, block_rows)), kBlockThreads};
  }
  [[nodiscard]] __device__ int64_t first_row() const { return int64_t{blockIdx.x} * block_rows; }
  [[nodiscard]] __device__ int count() const {
    return min(rows.count - first_row(), int64_t{block_rows});
  }

  // Brings a later block's part of an array to the L2 cache.
  template <class Element>
  __device__ void prefetch(const Element* array, int per_row = 1) const {
    const int64_t row = first_row() + lead_rows;
    if (threadIdx.x == 0 && row + block_rows <= rows.count)
      prefetch_range(array + row * per_row, block_rows * per_row * sizeof(Element));
  }

  // Stages the rows, and calls use(row, run, look_up(row)) for each. Teams have one row each, and
  // all call: those past the last, with an empty run.
  template <class S, class Form, class LookUp, class Use>
  __device__ Staged visit(LookUp look_up, Use use) const {
    using Run = SharedRun<S, Form::kWhole>;
    __shared__ __align__(128) uint4 packs[kStagedPacks];
    const Staged staged{packs, Form::kWhole ? shuffle_mask : 0};
    const int skew = start_copies<S>(staged);
    const int steps = static_cast<unsigned>(rows.length) / Run::kStep;
    int i = threadIdx.x >> (Form::kTeams ? team_shift : 0);
    auto known = look_up(first_row() + min(i, count() - 1));  // while the copies are in flight
    await_copies<0>();
    __syncthreads();
    if constexpr (Form::kTeams) {
      const int member = threadIdx.x & ((1 << team_shift) - 1);
      const int first = member * span >> team_shift;
      const int own = i < count() ? min((member + 1) * span >> team_shift, steps) - first : 0;
      use(first_row() + i, Run{staged, skew + i * steps + first, own, first * Run::kStep}, known);
    } else {
      while (i < count()) {
        const auto own = known;
        if (i + kBlockThreads < count()) known = look_up(first_row() + i + kBlockThreads);
        use(first_row() + i, Run{staged, skew + i * steps, steps, 0}, own);
        i += kBlockThreads;
      }
    }
    return staged;
  }

  Rows rows;
  int team_shift;
  int block_rows;
  int lead_rows;
  int shuffle_mask;
  int span;  // the steps that a team shares out evenly, which may reach past the row's end

 private:
  // Even shares of a row such as 255 elements all start in the same few banks, which triples the
  // time. Slightly longer ones move apart.
  [[nodiscard]] int span_clear_of_conflicts() const {
    constexpr int kHarmless = 2;
    const int length = rows.length;
    const int team = 1 << team_shift;
    for (int span = length; team > 1 && span <= length + length / 3; span += team) {
      const auto conflicts = [&](int step) {
        return bank_conflicts([&](int lane) {
          const int first = (lane & (team - 1)) * span >> team_shift;
          return ((lane >> team_shift) * length + first + step) * size_of(rows.dtype);
        });
      };
      if (conflicts(0) <= kHarmless && conflicts(1) <= kHarmless) return span;
    }
    return length;
  }

  // Returns how many elements into its pack the first row starts.
  template <class S>
  __device__ int start_copies(const Staged& staged) const {
    constexpr int kLanes = Slice<S>::kLanes;
    const S* start = rows.start<S>(first_row());
    const int skew = reinterpret_cast<uintptr_t>(start) % kPackBytes / sizeof(S);
    const unsigned end = skew + count() * static_cast<int>(rows.length);
    const uint4* source = reinterpret_cast<const uint4*>(start - skew) + threadIdx.x;
    staged.for_own_packs(ceil_div(end, kLanes), [&](uint4* pack, int offset) {
      copy_async<kPackBytes>(pack, source + offset);
    });
    commit_copies();
    prefetch(rows.start<S>(0), rows.length);
    return skew;
  }
};

// Reduces a row. Returns true in the one thread whose `state` is then the whole row's.
template <class Form, class Op, class Run>
__device__ bool reduce_run(const Op& op, const RowBlocks& blocks, const Run& run,
                           typename Op::State& state) {
  op.add(state, run);
  if constexpr (!Form::kTeams) return true;
  state = reduce_lanes(1 << blocks.team_shift, state, op);
  return run.first == 0 && run.steps > 0;
}

template <class Op>
struct ShortRowArguments {
  Op op;
  RowBlocks blocks;
};

template <class S, class Op, class Form>
__global__ void __launch_bounds__(kBlockThreads)
    short_row_kernel(const __grid_constant__ ShortRowArguments<Op> arguments) {
  const Op& op = arguments.op;
  await_prior_kernels();
  arguments.blocks.template visit<S, Form>([](int64_t) { return 0; },
                                           [&](int64_t row, const auto& run, int) {
                                             typename Op::State state;
                                             if (reduce_run<Form>(op, arguments.blocks, run, state))
                                               op.finish(row, state);
                                           });
}

template <class S, class Op>
void reduce_short_rows(const Cuda& cuda, const Op& op, const Rows& rows) {
  const RowBlocks blocks(rows, kReducingThreads);
  blocks.dispatch([&]<class Form>(Form) {
    launch(cuda, short_row_kernel<S, Op, Form>, blocks.grid(), {op, blocks});
  });
}

}  // namespace apex::reduce
