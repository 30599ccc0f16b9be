// What a pattern of accesses to shared memory costs, for the host to choose among patterns.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace apex {

// The most words that one bank must serve when each lane reads at byte_of(lane), among the lanes
// that are served together. Only neighbouring lanes may share a word.
template <int kWordBytes = 4, class ByteOf>
int bank_conflicts(ByteOf byte_of) {
  constexpr int kBanks = 128 / kWordBytes;
  std::array<int, kBanks> words{};
  int64_t last = -1;
  for (int lane = 0; lane < kBanks; ++lane) {
    const int64_t word = byte_of(lane) / kWordBytes;
    if (word != last) ++words[word % kBanks];
    last = word;
  }
  return std::ranges::max(words);
}

}  // namespace apex
