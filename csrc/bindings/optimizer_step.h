// The whole of Optimizer.step(), for any rule: walk the params, then run the step on each device.
// Nothing is cached between steps, so nothing can go stale, whatever a trainer swaps in between.
#pragma once

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "bindings/param_group.h"
#include "bindings/shards.h"
#include "bindings/state_reader.h"
#include "optim/step.h"

namespace apex::bindings {

using OptionalTensor = std::optional<at::Tensor>;

// Loss scaling comes in two forms. torch's GradScaler has looked for overflow and gives
// `found_inf`, and `scale` unless it has unscaled already. FusedGradScaler gives `scale` alone.
struct LossScaling {
  OptionalTensor scale;
  OptionalTensor found_inf;

  [[nodiscard]] bool checks_overflow() const { return scale && !found_inf; }
  [[nodiscard]] bool unscales_in_place() const { return scale && found_inf; }
};

// The gradient norm, and whether the step was skipped; each only where it was asked for.
using StepResult = std::pair<OptionalTensor, OptionalTensor>;

enum StateKey { kCount, kStatistic, kRemainder, kMasterWeight, kScales, kMoments };

// `layout` is a StateLayout, which keeps the strings alive.
inline StateReader::Keys state_keys(py::handle layout) {
  StateReader::Keys keys;
  keys[kCount] = interned<"step">();
  keys[kRemainder] = interned<"remainder">();
  keys[kMasterWeight] = interned<"master_weight">();
  keys[kScales] = interned<"scales">();
  const Items statistics(layout.attr(interned<"statistics">()));
  if (statistics.size() > 0) keys[kStatistic] = statistics[0];
  const Items moments(layout.attr(interned<"moments">()));
  for (int k = 0; k < moments.size(); ++k) keys.at(kMoments + k) = moments[k];
  return keys;
}

template <class R, class Updater, class ReadOptions>
class OptimizerStep {
 public:
  OptimizerStep(py::handle optimizer, LossScaling scaling, ReadOptions read_options)
      : optimizer_(optimizer),
        scaling_(std::move(scaling)),
        read_options_(read_options),
        groups_(optimizer.attr(interned<"param_groups">()), "param_groups must be a list"),
        layout_(optimizer.attr(interned<"_layout">())),
        state_keys_(state_keys(layout_)),
        states_(optimizer.attr(interned<"state">()), state_keys_),
        master_weights_(optimizer.attr(interned<"master_weights">()).template cast<bool>()),
        capturable_(optimizer.attr(interned<"capturable">()).template cast<bool>()) {}

  StepResult run(optim::Clipping clipping) {
    gather();
    refuse_repeats();
    const py::object max_norm = optimizer_.attr(interned<"max_grad_norm">());
    const bool needs_norm = !max_norm.is_none() || scaling_.checks_overflow();
    auto [norm, skipped] = StepResult{measure(needs_norm), std::nullopt};

    for (DeviceWork& work : works_) {
      optim::Gradients& gradients = work.gradients;
      if (scaling_.found_inf) gradients.skip = work.scalar(*scaling_.found_inf, "found_inf");
      if (needs_norm) gradients.norm = work.scalar(*norm, "the gradient norm");
      gradients.skip_non_finite_norm = needs_norm;
      if (!max_norm.is_none()) {
        gradients.max_norm = as_scalar(work, max_norm, "max_grad_norm");
        gradients.clipping = clipping;
      }
      if (scaling_.checks_overflow() && !skipped) {
        skipped = work.empty({}, at::kFloat);
        gradients.skipped = skipped->template mutable_data_ptr<float>();
      }
      if (shards_.has_dtensors()) {
        work.batch.join_shards = [&](double* norms, int terms, optim::TensorNorm kind) {
          shards_.exchange(interned<"replicated">(), kind == optim::TensorNorm::kL2 ? 2 : INFINITY)
              .join(work, work.view_norms(norms, terms), work.spreads);
        };
      }
      work.run([&](const auto& backend) {
        if constexpr (R::kNeedsShapes) {
          work.updater.emplace(backend, work.batch, work, work.weights);
        } else {
          work.updater.emplace(backend, work.batch);
        }
      });
    }
    if (scaling_.checks_overflow() && !skipped)
      skipped = norm->isfinite().logical_not().to(at::kFloat);

    // Every device has its memory now, and nothing has changed yet.
    for (DeviceWork& work : works_) work.begin_writes();
    count_call();
    for (DeviceWork& work : works_) {
      work.write([&](const auto& backend) {
        work.updater->run(backend, work.gradients);
        if (work.scaled_grads.empty()) return;
        drop_repeats(work.scaled_grads);
        apply(backend, multi_tensor::Scale{{}, work.gradients.unscale}, work.scaled_grads);
      });
    }
    return {norm, skipped};
  }

 private:
  static constexpr int kOperands = optim::kFirstMoment + R::kMoments;
  static constexpr unsigned kWritten = (1U << kOperands) - 2;  // all but the gradient

  struct DeviceWork : Work {
    using Work::Work;
    optim::Batch<R> batch;
    optim::Gradients gradients;
    std::optional<Updater> updater;
    std::vector<multi_tensor::Row<2>> scaled_grads;
    std::vector<Spread> spreads;             // of each row
    std::vector<const at::Tensor*> weights;  // of each row, if the rule needs their shapes
    int64_t current_group = -1;
    at::ScalarType state_type = at::kFloat;  // of that group
    bool capturing = is_capturing();

    [[nodiscard]] bool has_fp64() const { return multi_tensor::has_fp64<kOperands>(batch.rows); }

    at::Tensor view_norms(double* norms, int terms) const {
      return at::from_blob(norms, {std::ssize(spreads), terms},
                           at::device(device()).dtype(at::kDouble));
    }
  };

  struct ParamState {
    Tensors<kOperands> operands{};
    float* count = nullptr;
    optim::Statistic statistic;
    const at::Tensor* scales = nullptr;
    unsigned codes = 0;  // a bit for each int8 operand
  };

  void gather() {
    for (int64_t g = 0; g < groups_.size(); ++g) {
      param_count_ += ParamGroup(groups_[g], g).params().size();
    }
    addresses_.reserve(param_count_);
    for (int64_t g = 0; g < groups_.size(); ++g) {
      const ParamGroup group(groups_[g], g);
      const Items params = group.params();
      for (int64_t i = 0; i < params.size(); ++i) {
        TORCH_CHECK_TYPE(as_tensor(params[i]) != nullptr, group.param_name(i), " is not a tensor");
        if (i == 0) home_ = as_tensor(params[i])->device();
        try {
          look_ahead_of_param(params, i);
          addresses_.push_back(visit(group, params[i]));
        } catch (const OperandError& error) {
          TORCH_CHECK(false, operand_name(group, error.operand), group.param_name(i), " ",
                      error.problem);
        }
      }
    }
  }

  // Apart from the walk, whose prefetches each probe of the set would have to wait behind.
  void refuse_repeats() const {
    AddressSet seen(addresses_.size());
    const auto repeat = std::ranges::find_if_not(
        addresses_, [&](const void* address) { return seen.insert(address); });
    if (repeat == addresses_.end()) return;
    for (int64_t g = 0, i = repeat - addresses_.begin();; ++g) {
      const ParamGroup group(groups_[g], g);
      TORCH_CHECK(i >= group.params().size(), group.param_name(i),
                  " is listed twice, or shares memory with another param");
      i -= group.params().size();
    }
  }

  // Returns the weight's address. Flattened, since in a file as large as torch's headers make it
  // GCC stops inlining even their getters. What is rare is kept out of line.
  [[gnu::flatten, gnu::noinline]] const void* visit(const ParamGroup& group, py::handle param) {
    const StateReader::Tensors* entry = states_.advance(param);
    const at::Tensor& grad = grad_of(THPVariable_Unpack(param.ptr()));
    if (!grad.defined()) return nullptr;
    const Shards::Local local = shards_.add(param, grad);
    DeviceWork& work = works_.of(local.weight);
    if (work.current_group != group.index()) open_group(work, group);
    if constexpr (R::kNeedsShapes) {
      if (!R::takes_shape(work.batch.groups.back().options, local.weight.dim()))
        OperandError::raise(optim::kWeight, "is not a matrix");
      work.weights.push_back(&local.weight);
    }
    ParamState state;
    if (entry == nullptr || !read_state(work, local.weight, *entry, state)) [[unlikely]]
      state = find_state(work, group, param, local);
    return add_row(work, param, local, state);
  }

  [[gnu::noinline]] void open_group(DeviceWork& work, const ParamGroup& group) {
    const Scalar lr = as_scalar(work, group.get<"lr">(), "lr");
    TORCH_CHECK(!work.capturing || capturable_,
                "to capture step() in a CUDA graph, build the optimizer with capturable=True");
    TORCH_CHECK(!work.capturing || !lr.on_host(),
                "to capture step() in a CUDA graph, param_groups[", group.index(),
                "]['lr'] must be a tensor on ", work.device(), "; change it with fill_()");
    work.batch.groups.push_back({lr, {}, read_options_(group)});
    work.batch.reserve(param_count_);
    work.spreads.reserve(param_count_);
    work.expect_writes(param_count_);
    work.current_group = group.index();
    work.state_type = group.state_dtype();
    if (work.state_type == at::kFloat) return;
    optimizer_.attr(interned<"_check_state_dtype">())(group.dict());
    work.batch.compact = true;
  }

  // For a param whose entry is out of order, missing or incomplete.
  [[gnu::noinline]] ParamState find_state(const DeviceWork& work, const ParamGroup& group,
                                          py::handle param, const Shards::Local& local) {
    ParamState state;
    if (read_state(work, local.weight, states_.look_up(param), state)) return state;
    // A faulty param gets no state.
    Work(work.device()).row(std::array{&local.grad, &local.weight}, 0b10);
    if (work.capturing)
      OperandError::raise(optim::kWeight, "has no state: step once before capture");
    optimizer_.attr("_complete_state")(param, group.dict());
    states_.restart();
    const StateReader::Tensors* entry = states_.advance(param);
    if (!read_state(work, local.weight, entry != nullptr ? *entry : states_.look_up(param), state))
      OperandError::raise(optim::kWeight, "has a step count or norm that holds no memory");
    return state;
  }

  const void* add_row(DeviceWork& work, py::handle param, const Shards::Local& local,
                      ParamState& state) {
    const auto& [spread, weight, grad] = local;
    // The weight's dtype decides the precision of the maths.
    const bool too_wide = grad.scalar_type() == at::kDouble && weight.scalar_type() != at::kDouble;
    state.operands[optim::kGrad] = too_wide ? &narrowed(work, grad) : &grad;
    state.operands[optim::kWeight] = &weight;

    auto& row = work.append(work.batch.rows, state.operands, kWritten, state.codes);
    if (state.codes != 0) {
      work.batch.scales.resize(work.batch.rows.size() - 1);
      work.batch.scales.push_back(
          work.scales(*state.scales, optim::Int8Moments::blocks(row.numel)));
    }
    if (row.dtype[optim::kCompanion] == DType::kBFloat16)
      row.dtype[optim::kCompanion] = DType::kBits16;
    work.batch.add_counters(state.count, state.statistic);
    work.will_write(weight);
    if (spread != kPlain) work.will_write(THPVariable_Unpack(param.ptr()));
    work.spreads.push_back(spread);
    if (scaling_.unscales_in_place()) add_scaled_grad(work, grad);
    return TensorFields(weight).address(row.dtype[optim::kWeight], false);
  }

  [[gnu::noinline]] static const at::Tensor& narrowed(Work& work, const at::Tensor& grad) {
    return work.keep(grad.to(at::kFloat));
  }

  [[gnu::flatten, gnu::noinline]] static void add_scaled_grad(DeviceWork& work,
                                                              const at::Tensor& grad) {
    work.append(work.scaled_grads, std::array{&grad, &grad}, 0b10);
    work.will_write(grad);
  }

  // False if an entry is missing or of the wrong kind, which Python then puts right.
  bool read_state(const DeviceWork& work, const at::Tensor& weight,
                  const StateReader::Tensors& entry, ParamState& state) const {
    const auto read = [&](int key, at::ScalarType type, const at::Tensor*& tensor) {
      tensor = entry[key];
      return tensor != nullptr && tensor->scalar_type() == type;
    };
    const auto scalar = [&](int key, DType dtype) {
      return entry[key] != nullptr ? work.array(*entry[key], dtype, 1) : nullptr;
    };
    const at::ScalarType type = weight.scalar_type();
    state.count = static_cast<float*>(scalar(kCount, DType::kFloat32));
    bool valid = state.count != nullptr;
    const auto [first, count] = R::moment_keys(work.batch.groups.back().options);
    const at::ScalarType moment_type = type == at::kDouble ? type : work.state_type;
    for (int k = 0; k < count; ++k) {
      valid &= read(kMoments + first + k, moment_type, state.operands[optim::kFirstMoment + k]);
    }
    if (moment_type == at::kChar) {
      valid &= read(kScales, at::kBFloat16, state.scales);
      state.codes = ((1U << count) - 1) << optim::kFirstMoment;
    }
    if constexpr (R::kHasStatistic) {
      const DType dtype = to_dtype(math_type(type));
      state.statistic = {scalar(kStatistic, dtype), dtype};
      valid &= state.statistic.data != nullptr;
    }
    const at::Tensor*& companion = state.operands[optim::kCompanion];
    if (master_weights_ && type == at::kBFloat16) valid &= read(kRemainder, type, companion);
    if (master_weights_ && type == at::kHalf) valid &= read(kMasterWeight, at::kFloat, companion);
    return valid;
  }

  [[nodiscard, gnu::noinline]] std::string operand_name(const ParamGroup& group,
                                                        int operand) const {
    if (operand == optim::kWeight) return "";
    if (operand == optim::kGrad) return "the gradient of ";
    if (operand == optim::kCompanion) return "the master weight of ";
    const int key = R::moment_keys(read_options_(group)).first + operand - optim::kFirstMoment;
    return "state '" + std::string(py::str(state_keys_[kMoments + key])) + "' of ";
  }

  // Runs the first pass over the gradients, and returns their norm if that is `wanted`.
  OptionalTensor measure(bool wanted) {
    const auto run = [&](DeviceWork& work, const at::Tensor* total, bool each) {
      if (scaling_.scale)
        work.gradients.unscale = work.scalar(*scaling_.scale, "grad_scale").reciprocal();
      work.run([&](const auto& backend) {
        optim::measure(backend, work.batch, work.gradients,
                       total != nullptr ? total->mutable_data_ptr() : nullptr,
                       total != nullptr ? to_dtype(total->scalar_type()) : DType::kAbsent, each);
      });
    };
    if (!wanted) {
      for (DeviceWork& work : works_) run(work, nullptr, false);
      return std::nullopt;
    }
    return shards_.exchange(optimizer_.attr(interned<"grad_norm_group">()), 2)
        .total(works_, home_, [&](DeviceWork& work, at::ScalarType type, bool each) {
          const at::Tensor total = each ? at::Tensor() : work.empty({}, type);
          run(work, each ? nullptr : &total, each);
          return each ? work.view_norms(work.gradients.l2_norms, 1) : total;
        });
  }

  void count_call() const {
    std::vector<at::Tensor> on_device;
    const py::handle key = interned<"step">();
    for (int64_t g = 0; g < groups_.size(); ++g) {
      const py::handle calls = find(groups_[g], key);
      const at::Tensor* tensor = !calls || PyLong_Check(calls.ptr()) ? nullptr : as_tensor(calls);
      if (tensor == nullptr) {
        groups_[g][key] = calls ? calls + py::int_(1) : py::object(py::int_(1));
      } else if (tensor->is_cpu()) {
        tensor->fill_(tensor->item<int64_t>() + 1);  // add_() would allocate
      } else {
        on_device.push_back(*tensor);
      }
    }
    if (!on_device.empty()) at::_foreach_add_(on_device, 1);
  }

  const py::handle optimizer_;
  const LossScaling scaling_;
  const ReadOptions read_options_;
  const Items groups_;
  const py::object layout_;
  const StateReader::Keys state_keys_;
  StateReader states_;
  const bool master_weights_;
  const bool capturable_;
  size_t param_count_ = 0;
  std::vector<const void*> addresses_;  // of each param, or null if it takes no part
  c10::Device home_ = at::kCPU;
  PerDevice<DeviceWork> works_;
  Shards shards_{[this] { return optimizer_.attr("_params"); }};
};

// Binds name(optimizer, grad_scale, found_inf). `configure(optimizer)` reads the optimizer's own
// options, and returns a function from a ParamGroup to R::Options.
template <class R, class Updater = optim::Updater<R>, class Configure>
void define_step(py::module_& module, const char* name, Configure configure,
                 optim::Clipping clipping = optim::Clipping::kTorch) {
  define(module, name,
         [=](py::handle optimizer, const OptionalTensor& scale, const OptionalTensor& found_inf) {
           using Step = OptimizerStep<R, Updater, decltype(configure(optimizer))>;
           return Step(optimizer, {scale, found_inf}, configure(optimizer)).run(clipping);
         });
}

}  // namespace apex::bindings
