// How a weight and its companion tensor hold one full-precision value. No rule knows of this.
#pragma once

#include "type_shim.h"

namespace apex::optim {

// The pair's dtypes tell the format.
enum class WeightFormat : uint8_t {
  kPlain,      // no companion
  kRemainder,  // a bf16 weight and the 16 bits that complete it to fp32
  kMaster,     // an fp16 weight and an fp32 copy
  kMirror,     // a full-precision weight and a rounded copy that is only written
};

APEX_HD WeightFormat weight_format(DType weight, DType companion) {
  if (companion == DType::kAbsent) return WeightFormat::kPlain;
  if (companion == DType::kBits16) return WeightFormat::kRemainder;
  return weight == DType::kFloat16 && companion == DType::kFloat32 ? WeightFormat::kMaster
                                                                   : WeightFormat::kMirror;
}

// The remainder is the signed distance, in fp32 ulps, from the bf16 weight to the true value.
APEX_HD float join_remainder(float weight, float remainder) {
  const auto bits = bit_cast<uint32_t>(weight);
  const int32_t distance = bit_cast<int32_t>(remainder) >> 16;
  const int32_t magnitude = static_cast<int32_t>(bits & 0x7fffffff) + distance;
  // Only a weight that the user has zeroed can go below zero, which would wrap round to NaN.
  return bit_cast<float>((bits & 0x80000000) | (magnitude < 0 ? 0 : magnitude));
}

// Rounds to nearest with ties away from zero: ties to even would need a 17th remainder bit.
APEX_HD void split_remainder(float value, float& weight, float& remainder) {
  // Rounding a NaN's payload up could carry into the sign.
  const uint32_t bits = value != value ? 0x7fc00000 : bit_cast<uint32_t>(value);
  weight = bit_cast<float>((bits + 0x8000) & 0xffff0000);
  remainder = bit_cast<float>(bits << 16);
}

// A weight that no longer matches its master was overwritten by the user, and wins.
APEX_HD float join_master(float weight, float master) {
  return widen(to_half(master)) == weight ? master : weight;
}

// Every optimizer op's operands start with these.
enum Operand : uint8_t { kGrad, kWeight, kCompanion, kFirstMoment };

// Turns the tile's weights into their full-precision values.
template <class Tile, class T = typename Tile::Value>
APEX_HD void join_weights(Tile& tile) {
  if constexpr (std::same_as<T, float>) {
    const WeightFormat format = weight_format(tile.dtype(kWeight), tile.dtype(kCompanion));
    if (format == WeightFormat::kRemainder) {
      tile.each([](T&, T& weight, T& low, auto&...) { weight = join_remainder(weight, low); });
    } else if (format == WeightFormat::kMaster) {
      tile.each([](T&, T& weight, T& master, auto&...) { weight = join_master(weight, master); });
    }
  }
}

// The reverse. The store does whatever rounding is left.
template <class Tile, class T = typename Tile::Value>
APEX_HD void split_weights(Tile& tile) {
  const WeightFormat format = weight_format(tile.dtype(kWeight), tile.dtype(kCompanion));
  if (format == WeightFormat::kMaster || format == WeightFormat::kMirror) {
    tile.each([](T&, T& weight, T& copy, auto&...) { copy = weight; });
  } else if constexpr (std::same_as<T, float>) {
    if (format == WeightFormat::kRemainder) {
      tile.each([](T&, T& weight, T& low, auto&...) { split_remainder(weight, weight, low); });
    }
  }
}

}  // namespace apex::optim
