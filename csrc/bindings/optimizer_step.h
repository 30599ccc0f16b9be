// The whole of Optimizer.step(), for any rule: walk the params, then run the step on each device.
#pragma once

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "bindings/param_walk.h"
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

template <class R, class Updater, class ReadOptions>
class OptimizerStep {
 public:
  OptimizerStep(py::handle optimizer, LossScaling scaling, ReadOptions read_options)
      : optimizer_(optimizer),
        scaling_(std::move(scaling)),
        walk_(optimizer, read_options, scaling_.unscales_in_place()) {}

  StepResult run(optim::Clipping clipping) {
    walk_.run();
    const py::object max_norm = optimizer_.attr(interned<"max_grad_norm">());
    const bool needs_norm = !max_norm.is_none() || scaling_.checks_overflow();
    auto [norm, skipped] = StepResult{measure(needs_norm), std::nullopt};

    for (DeviceWork& work : walk_.works) {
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
      if (walk_.shards.has_dtensors()) {
        work.batch.prepare_join = [&](double* norms, int terms, optim::TensorNorm kind) {
          return walk_.shards
              .exchange(interned<"replicated">(), kind == optim::TensorNorm::kL2 ? 2 : INFINITY)
              .prepare_join(work, work.view_norms(norms, terms), work.spreads);
        };
        optim::join_norms(work.batch, gradients);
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
    for (DeviceWork& work : walk_.works) work.begin_writes();
    count_call();
    for (DeviceWork& work : walk_.works) {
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
  struct DeviceWork : ParamWork<R> {
    using ParamWork<R>::ParamWork;
    optim::Gradients gradients;
    std::optional<Updater> updater;

    at::Tensor view_norms(double* norms, int terms) const {
      return at::from_blob(norms, {std::ssize(this->spreads), terms},
                           at::device(this->device()).dtype(at::kDouble));
    }
  };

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
      for (DeviceWork& work : walk_.works) run(work, nullptr, false);
      return std::nullopt;
    }
    return walk_.shards.exchange(optimizer_.attr(interned<"grad_norm_group">()), 2)
        .total(walk_.works, walk_.home, [&](DeviceWork& work, at::ScalarType type, bool each) {
          const at::Tensor total = each ? at::Tensor() : work.empty({}, type);
          run(work, each ? nullptr : &total, each);
          return each ? work.view_norms(work.gradients.l2_norms, 1) : total;
        });
  }

  void count_call() const {
    std::vector<at::Tensor> on_device;
    const py::handle key = interned<"step">();
    for (int64_t g = 0; g < walk_.groups.size(); ++g) {
      const py::handle calls = find(walk_.groups[g], key);
      const at::Tensor* tensor = !calls || PyLong_Check(calls.ptr()) ? nullptr : as_tensor(calls);
      if (tensor == nullptr) {
        walk_.groups[g][key] = calls ? calls + py::int_(1) : py::object(py::int_(1));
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
  ParamWalk<R, DeviceWork, ReadOptions> walk_;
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
