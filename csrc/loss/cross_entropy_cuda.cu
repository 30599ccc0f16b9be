// The forward pass is a row reduction, and then one more over the rows' losses.
#include "loss/cross_entropy.h"
#include "reduce/rows.cuh"

namespace apex::loss {
namespace {

template <class T>
struct ShortLoss : RowLoss<T> {
  int* counts;  // null to leave a loss for each row; otherwise each warp leaves a sum and a count
};

// About as many as shared memory has room for, but fp64 and an ElementRow need more registers.
template <class S, class Row>
constexpr int kResidentBlocks = sizeof(S) == 8                          ? 6
                                : std::same_as<Row, reduce::PackRow<S>> ? 12
                                                                        : 8;

// Beside a few logits, a second look at each row's loss and label would weigh.
template <class S, class Row, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kStagingThreads, kResidentBlocks<S, Row>)
    short_loss_kernel(const __grid_constant__ reduce::ShortRowArguments<ShortLoss<T>> arguments) {
  const ShortLoss<T>& op = arguments.op;
  T* const losses = static_cast<T*>(op.losses);
  await_prior_kernels();
  T sum = 0;
  int count = 0;
  const reduce::RowBlocks& blocks = arguments.blocks;
  const int64_t* const labels = blocks.stage_labels(op.labels);
  blocks.visit<S, Row>([&](int i, const Row& row, bool leads) {
    const int64_t index = blocks.first_row() + i;
    const int64_t label = labels[i];
    const auto state = row.reduce(op, blocks.team_shift);
    if (!leads) return;
    const T loss = op.record(index, label, state, [&] { return row[label]; });
    if (op.counts == nullptr) losses[index] = loss;
    sum += loss;
    count += label == op.ignore_index ? 0 : 1;
  });
  if (op.counts == nullptr) return;
  sum = reduce_lanes<kWarpSize>(sum);
  count = __reduce_add_sync(~0U, count);
  if (threadIdx.x % kWarpSize != 0) return;
  const int64_t warp = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
  losses[warp] = sum;
  op.counts[warp] = count;
}

// Returns what is left to add up.
template <class S, class T = MathOf<S>>
TotalLoss<T> form_losses(const Cuda& cuda, const CrossEntropyForward& problem) {
  const reduce::Rows& logits = problem.logits;
  if (logits.count == 0 || !reduce::are_short(logits)) {
    reduce::reduce_long_rows<S>(cuda, RowLoss<T>{problem}, logits);
    return {problem};
  }
  const reduce::RowBlocks blocks(logits);
  const Grid grid = blocks.grid(/*stages_labels=*/true);
  const int64_t warps = int64_t{grid.blocks.x} * grid.threads.x / kWarpSize;
  ShortLoss<T> op{{problem}, nullptr};
  if (problem.total != nullptr) {
    op.losses = cuda.scratch.allocate<T>(warps);
    op.counts = cuda.scratch.allocate<int>(warps);
  }
  const auto run_on = [&]<class Row>(Type<Row>) {
    launch(cuda, short_loss_kernel<S, Row>, grid, {op, blocks});
  };
  blocks.by_packs ? run_on(Type<reduce::PackRow<S>>{})
                  : reduce::dispatch_register_row<S>(logits.length, run_on);
  return {op, warps, op.counts};
}

}  // namespace

void run(const Cuda& cuda, const CrossEntropyForward& problem) {
  dispatch_number(problem.logits.dtype, [&]<class S>(Type<S>) {
    using T = MathOf<S>;
    const TotalLoss<T> total = form_losses<S>(cuda, problem);
    if (problem.total != nullptr) reduce::reduce_long_rows<T>(cuda, total, total.rows());
  });
}

}  // namespace apex::loss
