// A wide X is touched only at the two ends of a run of steps. In between, each step's polynomial P
// acts on the small square matrices: R <- P R P, and Q <- P Q, where Q is what X is yet to get.
#include "bindings/newton_schulz.h"

#include <ATen/ops/bmm.h>

#include "optim/symmetric.h"

namespace apex::bindings {
namespace {

using at::Tensor;
using optim::kSymmetricTile;

// Each further step of a run trades two products with X for three square ones.
bool runs_pay(int64_t rows, int64_t columns) {
  return 2 * std::max(rows, columns) > 3 * std::min(rows, columns);
}

// Products that are symmetric. Only strips from the diagonal on are multiplied out, which is up to
// half of the work.
class SymmetricProducts {
 public:
  SymmetricProducts(Executor& executor, int64_t count, int64_t side)
      : executor_(executor),
        count_(count),
        tiles_(static_cast<int>(ceil_div(side, kSymmetricTile))) {
    // Strips that are lower, or have fewer elements, leave a large GPU partly idle.
    constexpr int64_t kMinStripRows = 512;
    constexpr int64_t kMinStripElements = 1 << 22;
    const int64_t strips = std::min(side / kMinStripRows, count * side * side / kMinStripElements);
    strip_tiles_ = ceil_div(tiles_, static_cast<int>(std::max<int64_t>(strips, 1)));
  }

  void multiply(const Tensor& out, const Tensor& left, const Tensor& right) const {
    multiply_strips(out, left, right);
    if (strip_tiles_ < tiles_) complete({out.data_ptr(), count_, tiles_, strip_tiles_});
  }

  void polynomial(const Tensor& out, const Tensor& r, float a, float b, float c) const {
    multiply_strips(out, r, r);
    complete({out.data_ptr(), count_, tiles_, strip_tiles_, r.data_ptr(), a, b, c});
  }

 private:
  void multiply_strips(const Tensor& out, const Tensor& left, const Tensor& right) const {
    const int64_t height = int64_t{strip_tiles_} * kSymmetricTile;
    for (int64_t first = 0; first < out.size(1); first += height) {
      Tensor strip = out.slice(1, first, first + height).slice(2, first);
      at::bmm_out(strip, left.slice(1, first, first + height), right.slice(2, first));
    }
  }

  void complete(const optim::Symmetrize& problem) const {
    executor_.run([&](const auto& backend) { optim::run(backend, problem); });
  }

  Executor& executor_;
  int64_t count_;
  int tiles_;
  int strip_tiles_;
};

}  // namespace

int64_t NewtonSchulz::squares_size(int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(std::min(rows, columns), kSymmetricTile);
  return (runs_pay(rows, columns) ? 4 : 2) * pitch * pitch;
}

void NewtonSchulz::reserve_workspace(const Tensor& scratch) {
  if (!scratch.is_cuda()) return;
  const Tensor factor = scratch.as_strided({1, 1, 1}, {1, 1, 1}, 0).zero_();
  Tensor product = scratch.as_strided({1, 1, 1}, {1, 1, 1}, 1);
  at::bmm_out(product, factor, factor);
}

Tensor NewtonSchulz::run(Executor& executor, Tensor x, Tensor spare, const Tensor& squares) const {
  const bool tall = x.size(1) > x.size(2);
  const bool in_runs = runs_pay(x.size(1), x.size(2));
  const int64_t side = std::min(x.size(1), x.size(2));
  const int64_t pitch = round_up(side, kSymmetricTile);
  const SymmetricProducts products(executor, x.size(0), side);
  const Tensor buffers =
      squares.view({-1, x.size(0), pitch, pitch}).narrow(2, 0, side).narrow(3, 0, side);
  if (pitch > side) squares.zero_();  // so that initcheck finds no read of unwritten padding
  const Tensor r = buffers[0];
  const Tensor p = buffers[1];
  Tensor q = in_runs ? buffers[2] : p;
  Tensor product = in_runs ? buffers[3] : Tensor();

  for (int64_t done = 0; done < steps;) {
    // Rounding gives R small negative eigenvalues, which each step multiplies by a^2. So R is
    // formed anew every third step, and sooner at first, when most of its eigenvalues are tiny.
    const int64_t longest = done == 0 ? 2 : 3;
    const int64_t length = in_runs ? std::min(steps - done, longest) : 1;
    tall ? products.multiply(r, x.mT(), x) : products.multiply(r, x, x.mT());
    for (int64_t i = 0; i < length; ++i) {
      const Tensor& polynomial = i == 0 ? q : p;
      products.polynomial(polynomial, r, a, b, c);
      if (i + 1 < length) {
        products.multiply(product, polynomial, r);
        products.multiply(r, product, polynomial);
      }
      if (i > 0) {
        products.multiply(product, p, q);
        std::swap(q, product);
      }
    }
    tall ? at::bmm_out(spare, x, q) : at::bmm_out(spare, q, x);
    std::swap(x, spare);
    done += length;
  }
  return x;
}

}  // namespace apex::bindings
