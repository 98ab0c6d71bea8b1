// A core's pipes (scalar, vector, copy in, copy out) run concurrently. These order them.
#pragma once

#include "kernel_operator.h"

namespace ais {
using namespace AscendC;

// The event's second pipe waits for all that its first has been given.
template <HardEvent event>
__aicore__ inline void Await() {
  const event_t id = static_cast<event_t>(GetTPipePtr()->FetchEventID(event));
  SetFlag<event>(id);
  WaitFlag<event>(id);
}

// Even two vector instructions may overlap.
__aicore__ inline void Settle() { PipeBarrier<PIPE_V>(); }

}  // namespace ais
