// Both passes over short rows. A thread keeps its columns' weights, and the sums of their
// gradients, in registers from one tile to the next.
#include "norm/column_sums.cuh"
#include "norm/cuda.h"
#include "norm/launcher.cuh"
#include "norm/tile.cuh"

namespace apex::norm {
namespace {

template <class X, class C>
__global__ void __maxnreg__(tile_registers(false, sizeof(X), C::kCount))
    tiled_forward_kernel(const __grid_constant__ Arguments<Forward> arguments) {
  using Values = typename C::Values;
  using Place = TilePlace<C::kRows>;
  const Forward& problem = arguments.problem;
  const C columns(problem, arguments.layout);
  int shared_offset = 0;
  const Tile<X, C> x(columns, problem.x, kStages, shared_offset);
  const Tile<X, C> y(columns, problem.y, 1, shared_offset);
  const Tile<X, C> residual(columns, problem.residual, kStages, shared_offset);
  const Tile<X, C> sum(columns, problem.sum, 1, shared_offset);
  const float per_column = arguments.inverse_width_fp32;

  await_prior_kernels();
  Values scale, bias;
  columns.read(problem.weight, problem.scale_offset(), scale);
  columns.read(problem.bias, 0, bias);

  const auto compute = [&](const Place& place, int stage) {
    Values values;
    x.read(stage, values);
    if (problem.residual) {
      Values added;
      residual.read(stage, added);
#pragma unroll
      for (int k = 0; k < C::kCount; ++k) values[k] += added[k];
      sum.write(values);
    }
    const auto [mean, squares] =
        find_moments(problem.centered, per_column, [&](auto has_pivot, float pivot) {
          Pair<float> sums{};
#pragma unroll
          for (int k = 0; k < C::kCount; ++k) {
            float value = values[k];
            if constexpr (has_pivot) value = columns.holds(k) ? value - pivot : 0;
            sums = sums + Pair<float>{value, value * value};
          }
          return reduce_lanes<C::kTeam>(sums);
        });
    const float rstd = inverse_deviation(squares * per_column, static_cast<float>(problem.eps));
    if (threadIdx.x == 0 && place.has(columns.row))
      problem.record(place.in_matrix(columns.row), mean, rstd);
#pragma unroll
    for (int k = 0; k < C::kCount; ++k) values[k] = (values[k] - mean) * rstd * scale[k] + bias[k];
    y.write(values);
  };
  stream_tiles<true>(
      Place(problem.rows, Order::kAscending),
      [&](auto visit) {
        visit(x);
        if (problem.residual) visit(residual);
      },
      compute,
      [&](auto visit) {
        visit(y);
        if (problem.residual) visit(sum);
      });
}

// Adds up the block's teams in the memory that its tiles no longer need.
template <class C, class Values>
__device__ void write_partial_sums(const C& columns, Values& dweight, Values& dbias,
                                   float* partials) {
  const int both = 2 * columns.width;
  float* const shared = dynamic_shared<float>();
  __syncthreads();
  columns.write(shared + threadIdx.y * both, dweight);
  columns.write(shared + threadIdx.y * both + columns.width, dbias);
  __syncthreads();
  for (int column = thread_in_block(); column < both; column += block_threads()) {
    float total = 0;
#pragma unroll 8
    for (int team = 0; team < C::kRows; ++team) total += shared[team * both + column];
    partials[blockIdx.x * both + column] = total;
  }
}

template <class X, class C>
__global__ void __maxnreg__(tile_registers(true, sizeof(X), C::kCount))
    tiled_backward_kernel(const __grid_constant__ Arguments<Backward> arguments) {
  using Values = typename C::Values;
  using Place = TilePlace<C::kRows>;
  const Backward& problem = arguments.problem;
  const C columns(problem, arguments.layout);
  int shared_offset = 0;
  const Tile<X, C> saved(columns, problem.saved, kStages, shared_offset);
  const Tile<X, C> dy(columns, problem.dy, kStages, shared_offset);
  const Tile<X, C> dx(columns, problem.dx, 1, shared_offset);
  const Tile<X, C> dsum(columns, problem.dsum, kStages, shared_offset);
  const Tile<X, C> dx_narrow(columns, problem.dx_narrow, 1, shared_offset);
  const bool has_dx_narrow = sizeof(X) > 2 && problem.dx_narrow;
  const float per_column = arguments.inverse_width_fp32;
  const auto statistics = [&](const Place& place) {
    return place.has(columns.row) ? statistics_of<float>(problem, place.in_matrix(columns.row))
                                  : Pair<float>{};
  };

  await_prior_kernels();
  // Tiles go from last to first: the kernel that wrote dy has left its end in the L2 cache.
  const Place first(problem.rows, Order::kDescending);
  Pair<float> next_statistics = statistics(first);
  Values scale;
  columns.read(problem.weight, problem.scale_offset(), scale);
  Values dweight = {};
  Values dbias = {};

  const auto compute = [&](const Place& place, int stage) {
    const auto [mean, rstd] = next_statistics;
    next_statistics = statistics(place.after(1));
    Values normalized, h;
    saved.read(stage, normalized);
    dy.read(stage, h);
    Pair<float> sums{};
    if (place.has(columns.row)) {
#pragma unroll
      for (float& value : normalized) value = (value - mean) * rstd;
      sums = take_gradient(normalized, scale, h, dweight, dbias);
    }
    sums = reduce_lanes<C::kTeam>(sums);
    const InputGradient<float> gradient(problem.centered, rstd, sums.first * per_column,
                                        sums.second * per_column);
#pragma unroll
    for (int k = 0; k < C::kCount; ++k) h[k] = gradient(h[k], normalized[k]);
    if (problem.dsum) {
      Values passed;
      dsum.read(stage, passed);
#pragma unroll
      for (int k = 0; k < C::kCount; ++k) h[k] += passed[k];
    }
    if (problem.dx) dx.write(h);
    if (has_dx_narrow) dx_narrow.write(h);
  };
  stream_tiles<false>(
      first,
      [&](auto visit) {
        visit(saved);
        visit(dy);
        if (problem.dsum) visit(dsum);
      },
      compute,
      [&](auto visit) {
        if (problem.dx) visit(dx);
        if (has_dx_narrow) visit(dx_narrow);
      });
  if (arguments.partials != nullptr)
    write_partial_sums(columns, dweight, dbias, static_cast<float*>(arguments.partials));
}

// Nothing unless tiles suit the problem.
std::optional<Layout> choose_layout(const Problem& problem, DType widest, bool backward,
                                    std::initializer_list<const Matrix*> inputs,
                                    std::initializer_list<const Matrix*> outputs, const Gpu& gpu) {
  int staged_bytes = 0;
  for (const Matrix* input : inputs) {
    if (*input && input->stride != problem.width) return std::nullopt;
    staged_bytes += kStages * size_of(input->dtype);
  }
  for (const Matrix* output : outputs) staged_bytes += size_of(output->dtype);
  return tiled_layout({problem.rows, problem.width, size_of(widest)}, backward, staged_bytes, gpu);
}

template <class X, int kIndex = 0, int kTooNarrow = kMinTiledWidth - 1, class Body>
void dispatch_shape(const Layout& layout, Body body) {
  if constexpr (kIndex < kTileShapes.size()) {
    constexpr TileShape kShape = kTileShapes[kIndex];
    constexpr bool kIsUsed = kShape.serves(sizeof(X));
    if constexpr (kIsUsed) {
      if (layout.team_threads == kShape.team_threads && layout.packs == kShape.columns)
        return body(Type<X>{}, Type<Columns<kShape, kTooNarrow / kShape.team_threads>>{});
    }
    dispatch_shape<X, kIndex + 1, kIsUsed ? kShape.capacity() : kTooNarrow>(layout, body);
  }
}

// Calls body(Type<X>{}, Type<Columns>{}).
template <class Body>
void dispatch_tiled(DType dtype, const Layout& layout, Body body) {
  dispatch_number(dtype, [&]<class X>(Type<X>) {
    if constexpr (sizeof(X) <= sizeof(float)) {
      dispatch_shape<X>(layout, body);
    }
  });
}

}  // namespace

bool run_in_tiles(const Cuda& cuda, const Gpu& gpu, const Forward& problem, DType widest) {
  const auto layout = choose_layout(problem, widest, false, {&problem.x, &problem.residual},
                                    {&problem.y, &problem.sum}, gpu);
  if (!layout) return false;
  dispatch_tiled(widest, *layout, [&]<class X, class C>(Type<X>, Type<C>) {
    Launcher<Forward>(cuda, gpu, tiled_forward_kernel<X, C>, *layout).run(problem);
  });
  return true;
}

bool run_in_tiles(const Cuda& cuda, const Gpu& gpu, const Backward& problem) {
  if (problem.from_output) return false;
  const auto layout = choose_layout(problem, problem.input_dtype, true,
                                    {&problem.saved, &problem.dy, &problem.dsum},
                                    {&problem.dx, &problem.dx_narrow}, gpu);
  if (!layout) return false;
  float* const partials = problem.dweight || problem.dbias
                              ? cuda.scratch.allocate<float>(layout->row_blocks * 2 * problem.width)
                              : nullptr;
  dispatch_tiled(problem.input_dtype, *layout, [&]<class X, class C>(Type<X>, Type<C>) {
    Launcher<Backward>(cuda, gpu, tiled_backward_kernel<X, C>, *layout).run(problem, partials);
  });
  if (partials != nullptr) finish_column_sums(cuda, problem, partials, layout->row_blocks);
  return true;
}

}  // namespace apex::norm
