// A strict CPU model of the part of AscendC that our kernels use, for A2 and A3.
// What it lacks fails to compile, and what a chip forbids or leaves undefined throws.
#pragma once

#include <chrono>
#include <thread>

#include "queues.h"
#include "vector.h"

#define __aicore__
#define __global__
#define __gm__
#define GM_ADDR uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type)

namespace AscendC {

inline int64_t GetBlockIdx() { return model::ThisCore().index; }

inline int64_t GetBlockNum() { return model::ThisCore().count; }

// Counts at 50 MHz. A kernel that keeps asking is waiting for a process that needs the CPU.
inline int64_t GetSystemCycle() {
  using namespace std::chrono;
  const uint32_t earlier = model::ThisCore().clockReadings++;
  std::this_thread::sleep_for(microseconds(std::min(earlier, 100u) * 10));
  return duration_cast<nanoseconds>(steady_clock::now().time_since_epoch()).count() / 20;
}

}  // namespace AscendC
