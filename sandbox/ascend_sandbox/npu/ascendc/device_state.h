// The global memory that a kernel may touch, and running it on each core in turn.
#pragma once

#include "core.h"

namespace ascendc_model {

struct Region {
  const uint8_t* begin;
  size_t bytes;
  uint64_t bytesRead = 0;
};

struct DeviceState {
  std::vector<Region> regions;
  Core* core = nullptr;
};

inline DeviceState& Device() {
  static thread_local DeviceState state;
  return state;
}

inline Core& ThisCore() { return *Device().core; }

inline Core& Issue(Pipe pipe, const char* instruction) {
  Core& core = ThisCore();
  core.Issue(pipe, instruction);
  return core;
}

inline Region& RegionOf(const void* address, size_t bytes) {
  const auto* begin = static_cast<const uint8_t*>(address);
  for (Region& region : Device().regions) {
    if (begin >= region.begin && begin + bytes <= region.begin + region.bytes) return region;
  }
  Fault(ThisCore().instruction(), " touches global memory outside the kernel's tensors");
}

// Stands for `kernel<<<cores, nullptr, stream>>>`.
template <typename... Parameters>
auto Launch(void (*kernel)(Parameters...), uint32_t cores, std::nullptr_t, void* /*stream*/) {
  return [=](Parameters... arguments) {
    if (cores < 1 || cores > kVectorCores) Fault("a launch asks for ", cores, " cores");
    for (uint32_t index = 0; index < cores; ++index) {
      Core core(index, cores);
      Device().core = &core;
      kernel(arguments...);
      core.CheckEnd();
    }
  };
}

}  // namespace ascendc_model
