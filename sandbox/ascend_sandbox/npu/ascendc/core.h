// One vector core: its buffers, and what each of its pipes knows the others to have finished.
//
// Instructions run at once and in order here. On a chip the pipes run concurrently, so any two
// accesses to a buffer that nothing orders are reported, whatever result they happened to give.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace ascendc_model {

// A2 and A3: 192 KiB, of which Select takes 8.
constexpr size_t kUnifiedBufferBytes = 184 * 1024;
constexpr size_t kMostBuffers = 64;
constexpr size_t kBlockBytes = 32;
constexpr size_t kRepeatBytes = 256;
constexpr uint32_t kVectorCores = 40;

template <typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Fault(Parts... parts) {
  std::ostringstream text;
  ((text << "AscendC model: ") << ... << parts);
  throw std::runtime_error(text.str());
}

enum Pipe { kScalar, kVector, kCopyIn, kCopyOut, kPipes };
constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE2", "MTE3"};

// For each pipe, a count of its instructions.
using Clock = std::array<uint64_t, kPipes>;

struct Buffer {
  enum State { kFree, kHeld, kQueued };

  explicit Buffer(size_t size)
      : bytes(size), data(new uint8_t[size]), defined(new uint8_t[size]()) {}

  void Forget(size_t offset, size_t count) {
    std::memset(defined.get() + offset, 0, std::min(count, bytes - offset));
  }

  size_t bytes;
  std::unique_ptr<uint8_t[]> data, defined;
  Clock written{}, read{};
  State state = kHeld;
  const void* queue = nullptr;
  // Rises when a queue takes the buffer back, which outdates the tensors on it.
  uint64_t lease = 0;
  Clock handover{};
};

struct Place {
  Buffer* buffer = nullptr;
  size_t offset = 0;
  uint64_t lease = 0;
};

class Core {
 public:
  Core(uint32_t index, uint32_t count) : index(index), count(count) {}

  Buffer& Reserve(size_t bytes) {
    bytes = (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    reserved_ += bytes;
    if (reserved_ > kUnifiedBufferBytes) {
      Fault("InitBuffer overflows the unified buffer: ", reserved_, " of ", kUnifiedBufferBytes);
    }
    if (buffers_.size() == kMostBuffers) Fault("InitBuffer exceeds ", kMostBuffers, " buffers");
    return buffers_.emplace_back(bytes);
  }

  void Issue(Pipe pipe, const char* instruction) {
    pipe_ = pipe;
    instruction_ = instruction;
    ++issued_[pipe];
    Inherit(pipe);
    if (pipe == kScalar) finished_[kScalar][kScalar] = issued_[kScalar];
  }

  const uint8_t* Read(const Place& place, size_t bytes, size_t alignment = kBlockBytes) {
    Buffer& buffer = Check(place, bytes, alignment);
    CheckOrdered(buffer.written, "written");
    if (std::memchr(buffer.defined.get() + place.offset, 0, bytes)) {
      Fault(instruction_, " reads bytes that hold no defined value");
    }
    // The scalar pipe has its value before it issues anything else.
    if (pipe_ != kScalar) buffer.read[pipe_] = issued_[pipe_];
    return buffer.data.get() + place.offset;
  }

  uint8_t* Write(const Place& place, size_t bytes, size_t alignment = kBlockBytes) {
    Buffer& buffer = Check(place, bytes, alignment);
    CheckOrdered(buffer.written, "written");
    CheckOrdered(buffer.read, "read");
    buffer.written[pipe_] = issued_[pipe_];
    std::memset(buffer.defined.get() + place.offset, 1, bytes);
    return buffer.data.get() + place.offset;
  }

  // What is certain once the work given to `pipe` so far has ended.
  Clock Signal(Pipe pipe) {
    Inherit(pipe);
    Clock known = finished_[pipe];
    known[pipe] = issued_[pipe];
    return known;
  }

  void Wait(Pipe pipe, const Clock& signal) {
    for (int other = 0; other < kPipes; ++other) {
      finished_[pipe][other] = std::max(finished_[pipe][other], signal[other]);
    }
  }

  void SetFlag(Pipe from, Pipe to, int id) {
    if (!flags_.emplace(std::array<int, 3>{from, to, id}, Signal(from)).second) {
      Fault("SetFlag repeats a flag that nothing has waited for");
    }
  }

  void WaitFlag(Pipe from, Pipe to, int id) {
    const auto flag = flags_.find({from, to, id});
    if (flag == flags_.end()) Fault("WaitFlag would hang: its flag was never set");
    Wait(to, flag->second);
    flags_.erase(flag);
  }

  bool OverlapsEarlierWork() const { return finished_[pipe_][pipe_] + 1 < issued_[pipe_]; }

  const char* instruction() const { return instruction_; }

  void CheckEnd() const {
    if (!flags_.empty()) Fault("the kernel ends with a flag that nothing has waited for");
    for (const Buffer& buffer : buffers_) {
      if (buffer.queue && buffer.state != Buffer::kFree) {
        Fault("the kernel ends without freeing a queue's tensor");
      }
    }
  }

  const uint32_t index, count;
  uint32_t clockReadings = 0;

 private:
  // The scalar pipe issues every instruction, so what it has waited for holds for them all.
  void Inherit(Pipe pipe) {
    Clock known = finished_[kScalar];
    known[kScalar] = 0;
    Wait(pipe, known);
  }

  Buffer& Check(const Place& place, size_t bytes, size_t alignment) const {
    if (!place.buffer) Fault(instruction_, " is given a tensor with no buffer");
    Buffer& buffer = *place.buffer;
    if (place.lease != buffer.lease) Fault(instruction_, " uses a tensor after FreeTensor");
    if (buffer.state == Buffer::kQueued) Fault(instruction_, " uses a tensor before DeQue");
    if (place.offset % alignment) {
      Fault(instruction_, " has an operand that is not aligned to ", alignment, " bytes");
    }
    if (place.offset > buffer.bytes || bytes > buffer.bytes - place.offset) {
      Fault(instruction_, " runs past its buffer: ", bytes, " bytes at ", place.offset, " of ",
            buffer.bytes);
    }
    return buffer;
  }

  void CheckOrdered(const Clock& accesses, const char* how) const {
    for (int other = 0; other < kPipes; ++other) {
      const bool isThisInstruction = other == pipe_ && accesses[other] == issued_[other];
      if (accesses[other] > finished_[pipe_][other] && !isThisInstruction) {
        Fault(instruction_, " on pipe ", kPipeNames[pipe_], " races with pipe ", kPipeNames[other],
              ", by which its buffer is being ", how);
      }
    }
  }

  std::deque<Buffer> buffers_;
  size_t reserved_ = 0;
  Clock issued_{};
  std::array<Clock, kPipes> finished_{};
  std::map<std::array<int, 3>, Clock> flags_;
  Pipe pipe_ = kScalar;
  const char* instruction_ = "";
};

}  // namespace ascendc_model
