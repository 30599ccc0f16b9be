#include "bindings/collective.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace apex::bindings {
namespace {

// A template, since torch has renamed the call.
void all_gather(auto& group, at::Tensor gathered, at::Tensor sent) {
  const pybind11::gil_scoped_release while_other_ranks_arrive;
  c10d::AllgatherOptions options;
  options.asyncOp = false;  // NCCL then uses the current stream, and leaves no work to wait for
  c10::intrusive_ptr<c10d::Work> work;
  if constexpr (requires { group.all_gather_single(gathered, sent, options); }) {
    work = group.all_gather_single(gathered, sent, options);
  } else {
    work = group._allgather_base(gathered, sent, options);
  }
  if (work) work->wait();
}

// Offloaded params, with NCCL alone, send from a copy.
at::Tensor send_buffer(const c10d::ProcessGroup& group, const at::Tensor& norms) {
  const std::vector<c10::Device> served = group.getDeviceTypes();
  const bool is_served = std::ranges::count(served, norms.device().type(), &c10::Device::type) > 0;
  return is_served ? norms : at::empty_like(norms, at::device(served.at(0)));
}

struct Stage {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  at::Tensor sent;
  at::Tensor gathered;  // [ranks][sent's shape]
};

}  // namespace

// It gathers, where a sum or maximum would do: those depend on p, and a maximum may drop a NaN.
std::function<void()> prepare_exchange(std::span<const std::string> groups, const at::Tensor& norms,
                                       double p) {
  std::vector<Stage> stages;
  for (const std::string& name : groups) {
    const auto group = c10d::resolve_process_group(name);
    const at::Tensor sent = send_buffer(*group, norms);
    at::DimVector shape(norms.sizes());
    shape.insert(shape.begin(), group->getSize());
    stages.push_back({group, sent, sent.new_empty(shape)});
  }
  return [stages = std::move(stages), norms, p]() mutable {
    for (auto& [group, sent, gathered] : stages) {
      all_gather(*group, gathered.view(-1), sent.copy_(norms).view(-1));
      norms.copy_(at::linalg_vector_norm_out(sent, gathered, p, /*dim=*/0));
    }
  };
}

}  // namespace apex::bindings
