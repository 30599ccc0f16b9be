// The CPU traversal: one work list across all tensors, split evenly by elements.
#include <utility>
#include <vector>

#include "core/simd.h"
#include "multi_tensor/instances.h"

namespace apex::multi_tensor {
namespace {

// Short tiles keep many operands' streams going side by side; long ones spare a lone operand the
// overhead. With the prefetch, that is 15-35% faster than the hardware's own on two Zen 5 cores.
template <class Op>
constexpr int64_t kTileSize = Op::kOperands > 2 ? 128 : 512;
constexpr int64_t kPrefetchDistance = 256;
constexpr int kCacheLineBytes = 64;
constexpr int64_t kMinElementsPerThread = 32768;

template <class Op, class T>
class CacheTile {
 public:
  using Value = T;
  const int row;

  CacheTile(const Row<Op::kOperands>& tensors, int row) : row(row), tensors_(tensors) {}

  [[nodiscard]] DType dtype(int operand) const { return tensors_.dtype[operand]; }

  void load(int64_t first, int64_t size) {
    size_ = size;
    for (int k = 0; k < Op::kOperands; ++k) {
      windows_[k] = {tensors_.data[k], dtype(k), first, size, buffers_[k]};
      if (Op::has(kRead, k)) windows_[k].load();
    }
  }

  void store() const {
    for (int k = 0; k < Op::kOperands; ++k) {
      if (Op::has(kWrite, k)) windows_[k].store();
    }
  }

  template <class Body>
  void each(Body body) {
    simd::for_each(size_, by_index(body, Operands{}));
  }

  template <class Combine, class Term>
  T fold(Combine combine, Term term) {
    return simd::fold<T>(size_, combine, by_index(term, Operands{}));
  }

 private:
  using Operands = std::make_integer_sequence<int, Op::kOperands>;

  template <class Body, int... k>
  auto by_index(Body body, std::integer_sequence<int, k...> /*operands*/) {
    return [body, ... values = windows_[k].values()](int64_t i) { return body(values[i]...); };
  }

  const Row<Op::kOperands>& tensors_;
  int64_t size_ = 0;
  simd::Window<T> windows_[Op::kOperands];
  alignas(64) T buffers_[Op::kOperands][kTileSize<Op>];
};

template <int N>
void prefetch(const Row<N>& tensors, int64_t begin, int64_t end) {
  for (int k = 0; k < N; ++k) {
    const int bytes = size_of(tensors.dtype[k]);
    for (int64_t offset = begin * bytes; offset < end * bytes; offset += kCacheLineBytes) {
      __builtin_prefetch(static_cast<const char*>(tensors.data[k]) + offset);
    }
  }
}

struct Chunk {
  int64_t position;  // elements before it, in the whole list
  int64_t begin;     // within its row
  int row;
};

template <class T, class Op>
void run_chunk(const Op& op, Rows<Op> rows, const Chunk& chunk, int64_t slot,
               const Reduction<Op>& reduction) {
  if constexpr (Op::kTerms > 0) reduction.partials[slot] = {};
  if (op.template skips<T>(chunk.row)) return;
  const auto& tensors = rows[chunk.row];
  const int64_t end = std::min(tensors.numel, chunk.begin + kChunkSize<Op, Cpu>);
  CacheTile<Op, T> tile(tensors, chunk.row);
  for (int64_t first = chunk.begin; first < end; first += kTileSize<Op>) {
    // Where the distance leads past the end of this tensor, it goes on in the next.
    const int64_t size = std::min(kTileSize<Op>, end - first);
    int64_t ahead = first + kPrefetchDistance;
    for (auto row = rows.begin() + chunk.row; row != rows.end() && ahead + size > 0; ++row) {
      prefetch(*row, std::max<int64_t>(ahead, 0), std::min(ahead + size, row->numel));
      ahead -= std::max<int64_t>(row->numel, kCacheLineBytes);
    }
    tile.load(first, size);
    if constexpr (Op::kTerms > 0) {
      auto& partial = reduction.partials[slot];
      partial = CombineTerms<typename Op::Norm>{}(partial, op(tile));
    } else {
      op(tile);
    }
    tile.store();
  }
}

template <class Op>
void finish(const Reduction<Op>& reduction) {
  for (int job = reduction.first_job(); job < reduction.end_job(); ++job) {
    const Segment segment = reduction.segment(job);
    Terms<double, Op::kTerms> terms{};
    for (int64_t i = segment.begin; i < segment.end; ++i) {
      terms = CombineTerms<typename Op::Norm>{}(terms, reduction.partials[i]);
    }
    reduction.publish(job, terms);
  }
}

}  // namespace

template <class Op>
void apply(const Cpu& cpu, const Op& op, Rows<Op> rows, const Reduction<Op>& reduction) {
  std::vector<Chunk> chunks;
  chunks.reserve(rows.size());
  int64_t elements = 0;
  for (int row = 0; row < std::ssize(rows); ++row) {
    const int64_t count = chunk_count<Op, Cpu>(rows[row].numel);
    if constexpr (Op::kTerms > 0) {
      reduction.segments[row] = {std::ssize(chunks), std::ssize(chunks) + count};
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t begin = i * kChunkSize<Op, Cpu>;
      chunks.push_back({elements + begin, begin, row});
    }
    elements += std::max<int64_t>(rows[row].numel, 1);
  }

  // A thread takes the chunks that start in its range.
  cpu.parallel_for(elements, kMinElementsPerThread, [&](int64_t begin, int64_t end) {
    auto chunk = std::ranges::lower_bound(chunks, begin, {}, &Chunk::position);
    for (; chunk != chunks.end() && chunk->position < end; ++chunk) {
      dispatch_math(rows[chunk->row].math_dtype(), [&]<class T>(Type<T>) {
        simd::run(cpu.isa,
                  [&] { run_chunk<T>(op, rows, *chunk, chunk - chunks.begin(), reduction); });
      });
    }
  });
  if constexpr (Op::kTerms > 0) finish(reduction);
}

#define APEX_INSTANTIATE_OP(Op) \
  template void apply(const Cpu&, const Op&, Rows<Op>, const Reduction<Op>&);
#define APEX_INLINE_TASK(Task)
APEX_INSTANCES(APEX_INSTANTIATE_OP, APEX_INLINE_TASK)

}  // namespace apex::multi_tensor
