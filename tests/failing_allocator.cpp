// A CPU allocator for torch that grants a given number of requests, and then is out of memory.
#include <c10/core/CPUAllocator.h>

#include <atomic>

namespace {

struct FailingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes == 0 || grants-- > 0, "out of memory");
    return usual->allocate(bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::Allocator* usual = c10::GetCPUAllocator();
  std::atomic<int64_t> grants;
} allocator;

}  // namespace

extern "C" void fail_after(int grants) {
  allocator.grants = grants;
  c10::SetCPUAllocator(&allocator);
}

extern "C" void stop_failing() {
  allocator.grants = INT64_MAX;  // a storage goes back to its own allocator to grow
  c10::SetCPUAllocator(allocator.usual);
}
