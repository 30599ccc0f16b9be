// Cross-entropy of logits against class indices. Forward reads the logits once and keeps each
// row's log-sum-exp; backward reads them again and writes the gradient.
#pragma once

#include "core/exp.h"
#include "reduce/rows.h"

namespace apex::loss {

// In two terms, since the peak of a row that is all masked by a huge number would swallow the rest.
template <class T>
struct alignas(2 * sizeof(T)) LogSumExp {
  T peak;
  T log_mass;
};

struct CrossEntropy {
  reduce::Rows logits;
  const int64_t* labels;
  int64_t ignore_index;
  double smoothing;
  // A LogSumExp of the maths type for each row. For a mean one more follows, whose first term is
  // the number of rows that were not ignored.
  void* saved;

  [[nodiscard]] APEX_HD bool ignores(int64_t row) const { return labels[row] == ignore_index; }

  template <class T>
  [[nodiscard]] APEX_HD LogSumExp<T>& log_sum_exp(int64_t row) const {
    return static_cast<LogSumExp<T>*>(saved)[row];
  }
};

// Losses and their gradients are in the maths type.
struct CrossEntropyForward : CrossEntropy {
  void* losses;
  void* total;  // null to leave the losses unreduced
  bool mean;
};

struct CrossEntropyBackward : CrossEntropy {
  const void* upstream;
  int64_t upstream_stride;
  bool mean;
  void* dlogits;  // contiguous

  template <class T>
  [[nodiscard]] APEX_HD T upstream_of(int64_t row) const {
    return static_cast<const T*>(upstream)[row * upstream_stride];
  }

  // Of a row's loss in the result.
  template <class T>
  [[nodiscard]] APEX_HD T weight() const {
    return mean ? 1 / log_sum_exp<T>(logits.count).peak : 1;
  }
};

// On the CPU the caller checks the labels; on the GPU one that is out of range is an assertion.
void run(const Cpu& cpu, const CrossEntropyForward& problem);
void run(const Cpu& cpu, const CrossEntropyBackward& problem);
void run(const Cuda& cuda, const CrossEntropyForward& problem);
void run(const Cuda& cuda, const CrossEntropyBackward& problem);

template <class T>
struct RowLoss : CrossEntropyForward {
  struct State {
    T peak = -kInfinity<T>;
    T mass = 0;  // the sum of exp(logit - peak)
    T sum = 0;
  };

  // While every logit so far is -inf, subtracting their peak would give NaN.
  APEX_HD static T pivot(T peak) { return max_or_nan(peak, std::numeric_limits<T>::lowest()); }

  [[nodiscard]] APEX_HD bool skips(int64_t row) const { return ignores(row); }

  APEX_CALLS_BACK
  template <class Run>
  APEX_HD void add(State& state, const Run& run) const {
    const auto logit = [](T value, int) { return value; };
    const Run padded = run.padded(-kInfinity<T>);
    const T peak = padded.fold(state.peak, Max{}, logit);
    const auto weight = [by = pivot(peak)](T value, int) {
      return softmax_exponential(value - by);
    };
    state.mass = state.mass * weight(state.peak, 0) + padded.fold(T{0}, Sum{}, weight);
    state.peak = peak;
    if (smooths) state.sum += run.fold(T{0}, Sum{}, logit);
  }

  APEX_HD State operator()(const State& a, const State& b) const {
    const T peak = max_or_nan(a.peak, b.peak);
    return {peak,
            a.mass * softmax_exponential(a.peak - pivot(peak)) +
                b.mass * softmax_exponential(b.peak - pivot(peak)),
            a.sum + b.sum};
  }

  APEX_HD void finish(int64_t row, const State& state) const {
    const int64_t label = labels[row];
    static_cast<T*>(losses)[row] = record(row, label, state, [&] {
      return load_element<T>(logits.data, logits.dtype, row * logits.stride + label);
    });
  }

  // Keeps what the backward pass needs, and returns the loss. Only a valid label's logit is read.
  template <class ReadLogit>
  [[nodiscard]] APEX_HD T record(int64_t row, int64_t label, const State& state,
                                 ReadLogit read_logit) const {
    const T log_mass = std::log(state.mass);
    log_sum_exp<T>(row) = {state.peak, log_mass};
    if (label == ignore_index) return 0;
    if (label < 0 || label >= logits.length) {
      fail_on_device("cross_entropy: a target is neither a class index nor ignore_index");
      return std::numeric_limits<T>::quiet_NaN();
    }
    return shortfall(read_logit(), state) + log_mass;
  }

  // How far the target's logit, smoothed, lies below the peak.
  [[nodiscard]] APEX_HD T shortfall(T logit, const State& state) const {
    const T own = state.peak - logit;
    if (!smooths) return own;
    const T average = state.peak - state.sum / static_cast<T>(logits.length);
    return static_cast<T>(1 - smoothing) * own + static_cast<T>(smoothing) * average;
  }

  bool smooths = smoothing != 0;
};

// Reduces the losses, as one row.
template <class T>
struct TotalLoss : CrossEntropyForward {
  struct State {
    double sum = 0;
    int64_t count = 0;
  };

  [[nodiscard]] reduce::Rows rows() const { return {losses, kDTypeOf<T>, 1, length, 0}; }
  [[nodiscard]] APEX_HD static bool skips(int64_t /*row*/) { return false; }

  APEX_CALLS_BACK
  template <class Run>
  APEX_HD void add(State& state, const Run& run) const {
    state.sum += run.fold(T{0}, Sum{}, [](T loss, int) { return loss; });
    state.count += run.fold(0, Sum{}, [&](T, int i) { return count_at(run.first + i); });
  }

  APEX_HD State operator()(const State& a, const State& b) const {
    return {a.sum + b.sum, a.count + b.count};
  }

  APEX_HD void finish(int64_t /*row*/, const State& state) const {
    if (mean) log_sum_exp<T>(logits.count) = {static_cast<T>(state.count), 0};
    const double divisor = mean ? static_cast<double>(state.count) : 1;
    *static_cast<T*>(total) = static_cast<T>(state.sum / divisor);
  }

  [[nodiscard]] APEX_HD int count_at(int64_t i) const {
    return counts != nullptr ? counts[i] : (ignores(i) ? 0 : 1);
  }

  // Each of the losses is a row's, or else the sum over so many rows that are not ignored.
  int64_t length = logits.count;
  const int* counts = nullptr;
};

// The probabilities of a row's logits.
template <class T>
struct Softmax {
  APEX_HD static Softmax given(LogSumExp<T> saved) {
    return {saved.peak, exponential(-saved.log_mass)};
  }

  // From a run that holds the whole row.
  APEX_CALLS_BACK
  template <class Run>
  APEX_HD static Softmax of(const Run& row) {
    const T peak = row.fold(-kInfinity<T>, Max{}, [](T logit, int) { return logit; });
    const auto weight = [peak](T logit, int) { return softmax_exponential(logit - peak); };
    return {peak, 1 / row.fold(T{0}, Sum{}, weight)};
  }

  APEX_HD T operator()(T logit) const { return softmax_exponential(logit - pivot) * factor; }

  T pivot;
  T factor;
};

// The gradient of a row that is not ignored.
template <class T>
class RowGradient {
 public:
  // Of the row's own loss.
  explicit RowGradient(const CrossEntropyBackward& problem)
      : share_(static_cast<T>(problem.smoothing) / static_cast<T>(problem.logits.length)),
        label_share_(static_cast<T>(1 - problem.smoothing) + share_) {}

  [[nodiscard]] APEX_HD RowGradient times(T factor) const {
    RowGradient result = *this;
    result.scale_ *= factor;
    return result;
  }

  APEX_HD T operator()(T probability, bool is_label) const {
    return scale_ * (probability - (is_label ? label_share_ : share_));
  }

 private:
  T scale_ = 1;
  T share_;
  T label_share_;
};

}  // namespace apex::loss
