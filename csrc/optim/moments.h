// How moments are stored. No rule knows of this: a format decodes a tile's moments before the
// formula and encodes them after it.
//
// The compact formats round stochastically, since a second moment that is rounded to nearest never
// takes the 0.1% steps by which it should decay.
#pragma once

#include <utility>

#include "multi_tensor/apply.h"
#include "optim/master_weights.h"

namespace apex::optim {

// A step's random bits depend on its count and the element's place alone, so replicas agree and a
// resumed run repeats itself.
class Dither {
 public:
  Dither() = default;
  APEX_HD explicit Dither(int64_t count) : key_(mix(mix(static_cast<uint32_t>(count)))) {}

  // A fraction in 32 bits. The second moment shares its own with its maximum, and so stays below
  // it.
  APEX_HD uint32_t operator()(uint32_t index, int moment) const {
    return mix(index + key_) * (moment == 0 ? kGolden : 1);
  }

 private:
  static constexpr uint32_t kGolden = 0x9e3779b9;

  // Mostly multiplications: the GPU's units for shifts and logic are the busy ones here.
  APEX_HD static uint32_t mix(uint32_t counter) {
    const uint32_t spread = counter * kGolden;
    const uint64_t product = uint64_t{spread} * (spread ^ 0xb7e15163);
    return static_cast<uint32_t>(product) ^ static_cast<uint32_t>(product >> 32);
  }

  uint32_t key_;
};

// Calls body(std::integral_constant<int, moment>) for each moment that the row has.
APEX_CALLS_BACK
template <int kMoments, int kMoment = 0, class Tile, class Body>
APEX_HD void for_each_moment(const Tile& tile, Body body) {
  if constexpr (kMoment < kMoments) {
    if (tile.dtype(kFirstMoment + kMoment) != DType::kAbsent)
      body(std::integral_constant<int, kMoment>{});
    for_each_moment<kMoments, kMoment + 1>(tile, body);
  }
}

// In the maths type, or wherever a caller of amp_C keeps them.
struct PlainMoments {
  static constexpr DType kDType = DType::kFloat32;

  template <int kMoments, class Tile>
  APEX_HD static void decode(Tile& /*tile*/) {}
  template <int kMoments, class Tile>
  APEX_HD static void encode(Tile& /*tile*/, Dither /*dither*/) {}
};

struct BFloat16Moments : PlainMoments {
  static constexpr DType kDType = DType::kBFloat16;

  template <int kMoments, class Tile>
  APEX_HD static void encode(Tile& tile, Dither dither) {
    for_each_moment<kMoments>(tile, [&](auto moment) {
      constexpr int kMoment = decltype(moment)::value;
      tile.template each_of<kFirstMoment + kMoment>([dither](uint32_t index, float& value) {
        const uint32_t bits = bit_cast<uint32_t>(value) + (dither(index, kMoment) >> 16);
        value = value != value ? value : bit_cast<float>(bits & 0xffff0000);
      });
    });
  }
};

// A moment is rounded to three mantissa bits, and its byte counts how many such steps it lies below
// its block's largest. That spans a factor of 2^16 in the signed first moment and of 2^32 in the
// second, at any magnitude. The steps do not move with the block's scale, so a value that does not
// change gathers no rounding noise; and every value is a bf16, which is what checkpoints hold.
struct Int8Moments {
  static constexpr DType kDType = DType::kBits8;
  // Operands: the first moment's scale, then that of the second and its maximum.
  static constexpr int kFirstScale = kFirstMoment + 3;

  static int64_t blocks(int64_t numel) { return ceil_div(numel, multi_tensor::kBlockSize); }

  // `scales` is [blocks][2].
  static multi_tensor::Row<kFirstScale + 2> with_scales(const multi_tensor::Row<kFirstScale>& row,
                                                        BFloat16* scales) {
    auto result = row.operands(0, 1, 2, 3, 4, 5, 0, 0);
    for (int k = 0; k < 2; ++k) {
      result.data[kFirstScale + k] = scales;
      result.dtype[kFirstScale + k] = DType::kBFloat16;
    }
    return result;
  }

  template <int kMoments, class Tile>
  APEX_HD static void decode(Tile& tile) {
    for_each_moment<kMoments>(tile, [&](auto moment) {
      using Code = CodeOf<decltype(moment)::value>;
      tile.template each_of<Code::kOperand, Code::kScale>(
          [](uint32_t, float& value, float scale) { value = Code::decode(value, scale); });
    });
  }

  template <int kMoments, class Tile, class Noise>
  APEX_HD static void encode(Tile& tile, Noise dither) {
    tile.template each_of<kFirstScale, kFirstScale + 1>(
        [](uint32_t, float& first, float& second) { first = second = 0; });
    for_each_moment<kMoments>(tile, [&](auto moment) {
      constexpr int kMoment = decltype(moment)::value;
      using Code = CodeOf<kMoment>;
      tile.template each_of<Code::kOperand, Code::kScale>(
          [dither](uint32_t index, float& value, float& scale) {
            value = Code::round(value, dither(index, kMoment));
            scale = max_or_nan(scale, std::abs(value));
          });
    });
    tile.template share_block_maximum<kFirstScale>();
    tile.template share_block_maximum<kFirstScale + 1>();
    for_each_moment<kMoments>(tile, [&](auto moment) {
      using Code = CodeOf<decltype(moment)::value>;
      tile.template each_of<Code::kOperand, Code::kScale>(
          [](uint32_t, float& value, float scale) { value = Code::encode(value, scale); });
    });
  }

 private:
  // What is too small for its block gets code 0. For the first moment that is zero; for the second,
  // which divides, it is the lowest step.
  template <int kMoment>
  struct CodeOf {
    static constexpr int kOperand = kFirstMoment + kMoment;
    static constexpr bool kSigned = kMoment == 0;
    static constexpr int kScale = kFirstScale + (kSigned ? 0 : 1);
    static constexpr uint32_t kSign = kSigned ? 1U << 31 : 0;
    static constexpr int32_t kLargest = kSigned ? 0x7f : 0xff;
    static constexpr int kStepShift = 20;

    APEX_HD static int32_t origin(float scale) {
      return bit_cast<int32_t>(scale) - (kLargest << kStepShift);
    }

    // NaN becomes infinite, which has a place among the steps.
    APEX_HD static float round(float value, uint32_t fraction) {
      const float size = std::abs(value) < kInfinity<float> ? std::abs(value) : kInfinity<float>;
      const uint32_t bits =
          (bit_cast<uint32_t>(size) + (fraction >> (32 - kStepShift))) & ~0U << kStepShift;
      return bit_cast<float>(bits | (bit_cast<uint32_t>(value) & kSign));
    }

    APEX_HD static float encode(float value, float scale) {
      const auto bits = bit_cast<uint32_t>(value);
      const uint32_t height = std::max(static_cast<int32_t>(bits & ~kSign) - origin(scale), 0);
      return bit_cast<float>(height >> kStepShift | (bits & kSign) >> 24);
    }

    APEX_HD static float decode(float byte, float scale) {
      const int32_t code = bit_cast<int32_t>(byte) & kLargest;
      const int32_t size = (code << kStepShift) + origin(scale);
      if constexpr (!kSigned) return bit_cast<float>(std::max(size, 0));
      return bit_cast<float>((code == 0 ? 0 : size) | (bit_cast<uint32_t>(byte) << 24 & kSign));
    }
  };
};

// Between three moments as numbers and as bytes with their scales, for checkpoints.
template <multi_tensor::Access kNumbers, multi_tensor::Access kCoded>
struct Recode
    : multi_tensor::Elementwise<kNumbers, kNumbers, kNumbers, kCoded | multi_tensor::kBytes,
                                kCoded | multi_tensor::kBytes, kCoded | multi_tensor::kBytes,
                                kCoded | multi_tensor::kPerBlock,
                                kCoded | multi_tensor::kPerBlock> {
  static constexpr int kMaxRows = 1;
  static constexpr bool kTakesFp64 = false;
  using FastTypes = multi_tensor::Signatures<>;

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    if constexpr (kCoded == multi_tensor::kOptionalRead) {
      Int8Moments::decode<3>(tile);
      tile.each([](float& a, float& b, float& c, float x, float y, float z, auto...) {
        a = x, b = y, c = z;
      });
    } else {
      tile.each([](float a, float b, float c, float& x, float& y, float& z, auto...) {
        x = a, y = b, z = c;
      });
      Int8Moments::encode<3>(tile, [](uint32_t, int) { return 1U << 31; });  // to nearest
    }
  }
};

using DecodeMoments = Recode<multi_tensor::kOptionalWrite, multi_tensor::kOptionalRead>;
using EncodeMoments = Recode<multi_tensor::kOptionalRead, multi_tensor::kOptionalWrite>;

}  // namespace apex::optim
