// All that a kernel knows about where it runs. The bindings fill these in from PyTorch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct CUstream_st;

namespace apex {

// Uninitialised memory on the back end's device, valid for all work queued during the call.
class Scratch {
 public:
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 protected:
  ~Scratch() = default;
  virtual void* allocate_bytes(size_t bytes) = 0;
};

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

struct Cpu {
  using RangeBody = std::function<void(int64_t begin, int64_t end)>;

  Scratch& scratch;
  Isa isa;
  // Splits [0, count) over the thread pool, in ranges of at least `grain`.
  void (*parallel_for)(int64_t count, int64_t grain, const RangeBody& body);
};

struct Cuda {
  Scratch& scratch;
  CUstream_st* stream;  // on the current device
};

// GPU blocks that compute between their loads and their stores leave the memory idle at times,
// unless they prefetch what a later block will read. At 8 MB an H100's L2 cache drops it again.
inline constexpr int kLeadBytes = 3 << 20;

}  // namespace apex
