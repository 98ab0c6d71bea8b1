// Reserving buffers, and what orders the pipes: queues, flags and barriers.
#pragma once

#include "tensors.h"

enum pipe_t { PIPE_V = ascendc_model::kVector };
enum event_t { EVENT_ID0 };

namespace AscendC {

enum class TPosition { VECIN, VECOUT, VECCALC };

// The pipe that sets it, times 4, plus the pipe that waits.
enum class HardEvent {
  S_V = model::kScalar * 4 + model::kVector,
  S_MTE2 = model::kScalar * 4 + model::kCopyIn,
  S_MTE3 = model::kScalar * 4 + model::kCopyOut,
  V_S = model::kVector * 4 + model::kScalar,
  V_MTE3 = model::kVector * 4 + model::kCopyOut,
  MTE2_S = model::kCopyIn * 4 + model::kScalar,
  MTE3_S = model::kCopyOut * 4 + model::kScalar,
};

template <HardEvent event>
void SetFlag(int32_t id) {
  model::ThisCore().SetFlag(model::Pipe(int(event) / 4), model::Pipe(int(event) % 4), id);
}

template <HardEvent event>
void WaitFlag(int32_t id) {
  model::ThisCore().WaitFlag(model::Pipe(int(event) / 4), model::Pipe(int(event) % 4), id);
}

template <pipe_t pipe>
void PipeBarrier() {
  model::Core& core = model::ThisCore();
  core.Wait(model::Pipe(pipe), core.Signal(model::Pipe(pipe)));
}

template <TPosition position>
struct TBuf {
  template <typename T>
  LocalTensor<T> Get() const {
    return {{buffer}};
  }

  model::Buffer* buffer = nullptr;
};

}  // namespace AscendC

namespace ascendc_model {

// EnQue and DeQue order the consumer after the producer; FreeTensor and AllocTensor, the reverse.
template <Pipe producer, Pipe consumer, size_t depth>
class Queue {
 public:
  void Adopt(Buffer& buffer) {
    buffer.queue = this;
    buffer.state = Buffer::kFree;
    free_.push_back(&buffer);
  }

  template <typename T>
  AscendC::LocalTensor<T> AllocTensor() {
    if (free_.empty()) Fault("AllocTensor would hang: the queue has no free buffer");
    Buffer& buffer = Take(free_, producer);
    buffer.Forget(0, buffer.bytes);
    return {{&buffer, 0, buffer.lease}};
  }

  template <typename T>
  void EnQue(const AscendC::LocalTensor<T>& tensor) {
    if (queued_.size() == depth) Fault("EnQue exceeds the queue's depth of ", depth);
    Give("EnQue", tensor.place, queued_, producer).state = Buffer::kQueued;
  }

  template <typename T>
  AscendC::LocalTensor<T> DeQue() {
    if (queued_.empty()) Fault("DeQue would hang: the queue is empty");
    Buffer& buffer = Take(queued_, consumer);
    return {{&buffer, 0, buffer.lease}};
  }

  template <typename T>
  void FreeTensor(AscendC::LocalTensor<T>& tensor) {
    Buffer& buffer = Give("FreeTensor", tensor.place, free_, consumer);
    buffer.state = Buffer::kFree;
    ++buffer.lease;
  }

 private:
  Buffer& Take(std::deque<Buffer*>& line, Pipe waiter) {
    Buffer& buffer = *line.front();
    line.pop_front();
    buffer.state = Buffer::kHeld;
    ThisCore().Wait(waiter, buffer.handover);
    return buffer;
  }

  Buffer& Give(const char* call, const Place& place, std::deque<Buffer*>& line, Pipe giver) {
    Buffer* buffer = place.buffer;
    if (!buffer || buffer->queue != this || buffer->state != Buffer::kHeld ||
        buffer->lease != place.lease) {
      Fault(call, " is given a tensor that is not held from this queue");
    }
    buffer->handover = ThisCore().Signal(giver);
    line.push_back(buffer);
    return *buffer;
  }

  std::deque<Buffer*> free_, queued_;
};

}  // namespace ascendc_model

namespace AscendC {

template <TPosition position, int32_t depth>
struct TQue;

template <int32_t depth>
struct TQue<TPosition::VECIN, depth> : model::Queue<model::kCopyIn, model::kVector, depth> {};

template <int32_t depth>
struct TQue<TPosition::VECOUT, depth> : model::Queue<model::kVector, model::kCopyOut, depth> {};

template <TPosition from, TPosition to, int32_t depth>
struct TQueBind;

template <int32_t depth>
struct TQueBind<TPosition::VECIN, TPosition::VECOUT, depth>
    : model::Queue<model::kCopyIn, model::kCopyOut, depth> {};

struct TPipe {
  template <typename Queue>
  void InitBuffer(Queue& queue, uint8_t count, uint32_t bytes) {
    while (count--) queue.Adopt(model::ThisCore().Reserve(bytes));
  }

  template <TPosition position>
  void InitBuffer(TBuf<position>& scratch, uint32_t bytes) {
    scratch.buffer = &model::ThisCore().Reserve(bytes);
  }

  int8_t FetchEventID(HardEvent) { return EVENT_ID0; }
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
  static AscendC::TPipe pipe;
  return &pipe;
}
