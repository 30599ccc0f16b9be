// FusedMuon's step. Matrices of one shape go through the iteration together, as many at a time as
// fit a bounded scratch buffer; the groups that opt out go to Adam's kernel.
#include "optim/muon.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "bindings/module.h"
#include "bindings/newton_schulz.h"
#include "bindings/optimizer_step.h"

namespace apex::bindings {
namespace {

using optim::kCompanion, optim::kFirstMoment, optim::kGrad, optim::kWeight;

constexpr int64_t kScratchBytes = 1 << 30;

// What the walk over the params sees as the rule. Its state keys are Adam's two, then Muon's one.
struct MuonOrAdam : optim::Rule<optim::Adam::kMoments> {
  static constexpr bool kNeedsShapes = true;

  struct Options {
    bool use_muon;
    optim::Adam::Options adam;
    optim::Muon::Options muon;
    NewtonSchulz iteration;
    double eps;
    bool matches_adam_rms;
  };

  static optim::MomentKeys moment_keys(const Options& options) {
    return options.use_muon ? optim::MomentKeys{2, 1} : optim::MomentKeys{0, 2};
  }

  static bool takes_shape(const Options& options, int64_t dimensions) {
    return !options.use_muon || dimensions == 2;
  }
};

struct Matrix {
  // What must be equal within a batch. The sides are in the order in which the memory has them.
  struct Kind {
    int64_t rows;
    int64_t columns;
    NewtonSchulz iteration;
    double eps;

    auto operator<=>(const Kind&) const = default;

    [[nodiscard]] int64_t size() const { return rows * columns; }
    [[nodiscard]] int64_t squares_size() const { return NewtonSchulz::squares_size(rows, columns); }
    [[nodiscard]] int64_t scratch_size() const { return 2 * size() + squares_size(); }
  };

  Kind kind;
  size_t row;
};

class MuonUpdater {
 public:
  template <class Backend>
  MuonUpdater(const Backend& backend, const optim::Batch<MuonOrAdam>& all, Work& work,
              std::span<const at::Tensor* const> weights)
      : work_(work), type_(work.device().is_cuda() ? at::kHalf : at::kFloat) {
    std::vector<Matrix> matrices;
    for (size_t i = 0; i < all.rows.size(); ++i) {
      const auto& [lr, count, options] = all.groups[all.counters[i].group];
      if (!options.use_muon) {
        if (adam_.rows.empty() || all.counters[i].group != adam_group_)
          adam_.groups.push_back({lr, count, options.adam});
        adam_group_ = all.counters[i].group;
        adam_.rows.push_back(all.rows[i]);
        adam_.add_counters(all.counters[i].count);
        continue;
      }
      const int outer = weights[i]->stride(0) >= weights[i]->stride(1) ? 0 : 1;
      matrices.push_back(
          {{weights[i]->size(outer), weights[i]->size(1 - outer), options.iteration, options.eps},
           i});
    }
    std::ranges::stable_sort(matrices, std::less{}, &Matrix::kind);
    for (const Matrix& matrix : matrices) add(all, matrix.row, *weights[matrix.row]);
    allocate(backend, form_waves(matrices));
  }

  template <class Backend>
  void run(const Backend& backend, const optim::Gradients& gradients) const {
    optim::prepare(backend, muon_, gradients, plans_);
    adam_updater_->run(backend, gradients);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (const Wave& wave : waves_) run(backend, wave);
  }

 private:
  struct Wave {
    Matrix::Kind kind;
    int64_t first;
    int64_t count;
    multi_tensor::Reduction<optim::MuonMomentum> reduction;
  };

  // Each matrix has a group of its own, which holds its shape's factor.
  void add(const optim::Batch<MuonOrAdam>& all, size_t i, const at::Tensor& weight) {
    const auto& [lr, count, options] = all.groups[all.counters[i].group];
    const auto rows = static_cast<double>(weight.size(0));
    const auto columns = static_cast<double>(weight.size(1));
    optim::Muon::Options own = options.muon;
    own.shape_factor = options.matches_adam_rms ? 0.2 * std::sqrt(std::max(rows, columns))
                                                : std::sqrt(std::max(1.0, rows / columns));
    muon_.groups.push_back({lr, count, own});
    muon_.rows.push_back(all.rows[i].operands(kGrad, kWeight, kCompanion, kFirstMoment));
    muon_.add_counters(all.counters[i].count);
  }

  // Returns the elements of scratch that the largest wave needs.
  int64_t form_waves(const std::vector<Matrix>& matrices) {
    int64_t largest = 0;
    for (auto first = matrices.begin(); first != matrices.end();) {
      const Matrix::Kind& kind = first->kind;
      const auto end =
          std::ranges::upper_bound(first, matrices.end(), kind, std::less{}, &Matrix::kind);
      const int64_t bytes = std::max<int64_t>(kind.scratch_size() * c10::elementSize(type_), 1);
      const int64_t count =
          ceil_div(end - first, ceil_div(end - first, std::max<int64_t>(kScratchBytes / bytes, 1)));
      if (kind.size() > 0) waves_.push_back({kind, first - matrices.begin(), count});
      largest = std::max(largest, count * kind.scratch_size());
      first += count;
    }
    return largest;
  }

  template <class Backend>
  void allocate(const Backend& backend, int64_t scratch_size) {
    scratch_ = work_.empty({scratch_size}, type_);
    plans_ = backend.scratch.template allocate<optim::PlanSlot<optim::Muon>>(muon_.rows.size());
    norms_ = backend.scratch.template allocate<double>(muon_.rows.size());
    adam_updater_.emplace(backend, adam_);
    for (Wave& wave : waves_) {
      const std::vector<multi_tensor::Row<3>> sizes(wave.count, {.numel = wave.kind.size()});
      wave.reduction = {backend, sizes, {.per_row = norms_ + wave.first}};
    }
    if (!waves_.empty()) NewtonSchulz::reserve_workspace(scratch_);
  }

  template <class Backend>
  void run(const Backend& backend, const Wave& wave) const {
    const auto* plans = plans_ + wave.first;
    const Matrix::Kind& kind = wave.kind;
    const int64_t size = wave.count * kind.size();
    const at::Tensor squares = scratch_.narrow(0, 0, wave.count * kind.squares_size());
    const at::Tensor pair = scratch_.narrow(0, squares.numel(), 2 * size)
                                .view({2, wave.count, kind.rows, kind.columns});
    const DType dtype = to_dtype(type_);
    const DType unnormalized = dtype == DType::kFloat16 ? DType::kBFloat16 : dtype;
    // The wave's rows, with operand `slot` replaced by their matrices in `batch`.
    const auto rows_with = [&](auto pick, int slot, const at::Tensor& batch, DType stored) {
      std::vector<decltype(pick(0))> rows;
      for (int64_t i = 0; i < wave.count; ++i) {
        auto& row = rows.emplace_back(pick(i));
        row.data[slot] = static_cast<char*>(batch.data_ptr()) + i * kind.size() * size_of(stored);
        row.dtype[slot] = stored;
      }
      return rows;
    };
    const auto own = [&](auto... operands) {
      return [=, this](int64_t i) { return muon_.rows[wave.first + i].operands(operands...); };
    };

    const auto moving = rows_with(own(kGrad, kFirstMoment, kGrad), 2, pair[1], unnormalized);
    apply(backend, optim::MuonMomentum{{{}, plans}}, moving, wave.reduction);
    apply(backend, optim::MuonNormalize{{}, norms_ + wave.first, static_cast<float>(kind.eps)},
          rows_with([&](int64_t i) { return moving[i].operands(2, 2); }, 1, pair[0], dtype));
    const at::Tensor orthogonal = kind.iteration.run(work_, pair[0], pair[1], squares);
    apply(backend, optim::MuonWeights{{{}, plans}},
          rows_with(own(kGrad, kWeight, kCompanion), kGrad, orthogonal, dtype));
  }

  Work& work_;
  const at::ScalarType type_;  // of the iteration. A CPU multiplies fp32 faster than fp16.
  optim::Batch<optim::Adam> adam_;
  int adam_group_ = 0;
  std::optional<optim::Updater<optim::Adam>> adam_updater_;
  optim::Batch<optim::Muon> muon_;
  std::vector<Wave> waves_;
  at::Tensor scratch_;
  optim::PlanSlot<optim::Muon>* plans_ = nullptr;
  double* norms_ = nullptr;
};

MuonOrAdam::Options read_options(const ParamGroup& group) {
  if (!group.flag<"use_muon">(true)) return {.use_muon = false, .adam = adam_options(group, true)};
  const auto [a, b, c] = group.get<"ns_coefficients">().cast<std::array<double, 3>>();
  return {.use_muon = true,
          .muon = {group.number<"momentum">(), group.number<"weight_decay">(),
                   group.flag<"nesterov">()},
          .iteration = {a, b, c, group.get<"ns_steps">().cast<int64_t>()},
          .eps = group.number<"eps">(),
          .matches_adam_rms = group.get<"adjust_lr_fn">().equal(interned<"match_rms_adamw">())};
}

}  // namespace

void bind_muon(py::module_& module) {
  define_step<MuonOrAdam, MuonUpdater>(module, "muon_step",
                                       [](py::handle /*optimizer*/) { return &read_options; });
}

}  // namespace apex::bindings
