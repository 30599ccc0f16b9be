#pragma once

#include <bit>

#include "core/portable.h"

namespace apex {

// Divides numbers below 2^31 by a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value)
      : shift_(std::bit_width(value - 1)), factor_((uint64_t{1} << (31 + shift_)) / value + 1) {}

  [[nodiscard]] APEX_HD uint32_t quotient(uint32_t dividend) const {
    const uint32_t doubled = 2 * dividend;
    return static_cast<uint32_t>(uint64_t{doubled} * factor_ >> 32) >> shift_;
  }

 private:
  int shift_;
  uint32_t factor_;
};

}  // namespace apex
