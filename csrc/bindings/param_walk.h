// Checks an optimizer's params and turns them into each device's batch. Nothing is cached between
// steps, so nothing can go stale, whatever a trainer swaps in the meantime.
#pragma once

#include "bindings/param_group.h"
#include "bindings/shards.h"
#include "bindings/state_reader.h"
#include "optim/batch.h"

namespace apex::bindings {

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

// One device's share of the params.
template <class R>
struct ParamWork : Work {
  using Work::Work;
  optim::Batch<R> batch;
  std::vector<multi_tensor::Row<2>> scaled_grads;  // for unscaling in place
  std::vector<Spread> spreads;                     // of each row
  std::vector<const at::Tensor*> weights;          // of each row, if the rule needs their shapes
  int64_t current_group = -1;
  at::ScalarType state_type = at::kFloat;  // of that group
  bool capturing = is_capturing();

  [[nodiscard]] bool has_fp64() const {
    return multi_tensor::has_fp64<optim::kFirstMoment + R::kMoments>(batch.rows);
  }
};

template <class R, std::derived_from<ParamWork<R>> DeviceWork, class ReadOptions>
class ParamWalk {
 public:
  ParamWalk(py::handle optimizer, ReadOptions read_options, bool lists_scaled_grads)
      : groups(optimizer.attr(interned<"param_groups">()), "param_groups must be a list"),
        optimizer_(optimizer),
        read_options_(read_options),
        lists_scaled_grads_(lists_scaled_grads),
        layout_(optimizer.attr(interned<"_layout">())),
        state_keys_(state_keys(layout_)),
        states_(optimizer.attr(interned<"state">()), state_keys_),
        master_weights_(optimizer.attr(interned<"master_weights">()).template cast<bool>()),
        capturable_(optimizer.attr(interned<"capturable">()).template cast<bool>()) {}

  void run() {
    gather();
    refuse_repeats();
  }

  const Items groups;
  PerDevice<DeviceWork> works;
  Shards shards{[this] { return optimizer_.attr("_params"); }};
  c10::Device home = at::kCPU;  // of some param, with or without a gradient

 private:
  static constexpr int kOperands = optim::kFirstMoment + R::kMoments;
  static constexpr unsigned kWritten = (1U << kOperands) - 2;  // all but the gradient

  struct ParamState {
    Tensors<kOperands> operands{};
    float* count = nullptr;
    optim::Statistic statistic;
    const at::Tensor* scales = nullptr;
    unsigned codes = 0;  // a bit for each int8 operand
  };

  void gather() {
    for (int64_t g = 0; g < groups.size(); ++g) {
      param_count_ += ParamGroup(groups[g], g).params().size();
    }
    addresses_.reserve(param_count_);
    for (int64_t g = 0; g < groups.size(); ++g) {
      const ParamGroup group(groups[g], g);
      const Items params = group.params();
      for (int64_t i = 0; i < params.size(); ++i) {
        TORCH_CHECK_TYPE(as_tensor(params[i]) != nullptr, group.param_name(i), " is not a tensor");
        if (i == 0) home = as_tensor(params[i])->device();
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
      const ParamGroup group(groups[g], g);
      TORCH_CHECK(i >= group.params().size(), group.param_name(i),
                  " is listed twice, or shares memory with another param. To tie weights, "
                  "give both modules one Parameter, and again after load_state_dict(assign=True)");
      i -= group.params().size();
    }
  }

  // Returns the weight's address. Flattened, since in a file as large as torch's headers make it
  // GCC stops inlining even their getters. What is rare is kept out of line.
  [[gnu::flatten, gnu::noinline]] const void* visit(const ParamGroup& group, py::handle param) {
    const StateReader::Tensors* entry = states_.advance(param);
    const at::Tensor& grad = grad_of(THPVariable_Unpack(param.ptr()));
    if (!grad.defined()) return nullptr;
    const Shards::Local local = shards.add(param, grad);
    DeviceWork& work = works.of(local.weight);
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
      OperandError::raise(optim::kWeight, "has a step count or norm that is not a plain tensor");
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
    if (lists_scaled_grads_) add_scaled_grad(work, grad);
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

  const py::handle optimizer_;
  const ReadOptions read_options_;
  const bool lists_scaled_grads_;
  const py::object layout_;
  const StateReader::Keys state_keys_;
  StateReader states_;
  const bool master_weights_;
  const bool capturable_;
  size_t param_count_ = 0;
  std::vector<const void*> addresses_;  // of each param, or null if it takes no part
};

}  // namespace apex::bindings
