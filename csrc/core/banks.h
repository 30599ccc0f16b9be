// What a pattern of accesses to shared memory costs, for the host to choose among patterns.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace apex {

// The most words that one bank must serve when each lane of a warp reads at byte_of(lane). Only
// neighbouring lanes may share a word.
template <class ByteOf>
int bank_conflicts(ByteOf byte_of) {
  constexpr int kBanks = 32;
  std::array<int, kBanks> words{};
  int64_t last = -1;
  for (int lane = 0; lane < kBanks; ++lane) {
    const int64_t word = byte_of(lane) / 4;
    if (word != last) ++words[word % kBanks];
    last = word;
  }
  return std::ranges::max(words);
}

}  // namespace apex
