#include "optim/symmetric.h"

namespace apex::optim {

void run(const Cpu& cpu, const Symmetrize& problem) {
  auto* const matrices = static_cast<float*>(problem.matrices);
  const auto* const base = static_cast<const float*>(problem.base);
  cpu.parallel_for(problem.jobs(), 8, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Symmetrize::Job job = problem.job(index);
      for (int row = 0; job.works && row < kSymmetricTile; ++row) {
        for (int column = 0; column < kSymmetricTile; ++column) {
          const int64_t at = job.own + row * job.pitch + column;
          float& value = matrices[at];
          if (base != nullptr)
            value = problem.polynomial(value, base[at], job.on_diagonal && row == column);
          if (!job.on_diagonal) matrices[job.mirrored + column * job.pitch + row] = value;
        }
      }
    }
  });
}

}  // namespace apex::optim
