// Tensors in the unified buffer and in global memory, and the copies between them.
#pragma once

#include <atomic>

#include "device_state.h"

namespace AscendC {
namespace model = ascendc_model;

template <typename T>
struct LocalTensor {
  LocalTensor operator[](uint32_t offset) const {
    return {{place.buffer, place.offset + offset * sizeof(T), place.lease}};
  }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return {place};
  }

  T GetValue(uint32_t index) const {
    model::Core& core = model::Issue(model::kScalar, "GetValue");
    T value;
    std::memcpy(&value, core.Read((*this)[index].place, sizeof(T), sizeof(T)), sizeof(T));
    return value;
  }

  void SetValue(uint32_t index, T value) const {
    model::Core& core = model::Issue(model::kScalar, "SetValue");
    std::memcpy(core.Write((*this)[index].place, sizeof(T), sizeof(T)), &value, sizeof(T));
  }

  model::Place place;
};

// It has no SetValue: on a chip that goes through a cache, and cores overwrite each other.
template <typename T>
struct GlobalTensor {
  void SetGlobalBuffer(T* start) { address = start; }

  GlobalTensor operator[](uint64_t offset) const { return {address + offset}; }

  T GetValue(uint64_t index) const {
    model::Issue(model::kScalar, "GetValue");
    model::RegionOf(address + index, sizeof(T)).bytesRead += sizeof(T);
    return address[index];
  }

  T* address = nullptr;
};

struct DataCopyExtParams {
  DataCopyExtParams(uint16_t blockCount, uint32_t blockLen, uint32_t srcStride, uint32_t dstStride,
                    uint32_t /*reserved*/)
      : blockLen(blockLen) {
    if (blockCount != 1 || srcStride || dstStride) model::Fault("strided copies are not modelled");
    if (blockLen < 1 || blockLen >= 1 << 21) model::Fault("DataCopyPad of ", blockLen, " bytes");
  }

  uint32_t blockLen;
};

// Only the default, which leaves the rest of the last block undefined.
template <typename T>
struct DataCopyPadExtParams {};

}  // namespace AscendC

namespace ascendc_model {

inline void CopyIn(const char* instruction, const Place& to, const void* from, size_t bytes) {
  uint8_t* out = Issue(kCopyIn, instruction).Write(to, bytes);
  RegionOf(from, bytes).bytesRead += bytes;
  std::memcpy(out, from, bytes);
  std::atomic_thread_fence(std::memory_order_acquire);
  to.buffer->Forget(to.offset + bytes, -bytes % kBlockBytes);
}

inline void CopyOut(const char* instruction, void* to, const Place& from, size_t bytes) {
  Core& core = Issue(kCopyOut, instruction);
  const uint8_t* in = core.Read(from, bytes);
  RegionOf(to, bytes);
  // Copies out may land in any order, and words that the scalar pipe wrote are taken for a signal.
  if (from.buffer->written[kScalar] && core.OverlapsEarlierWork()) {
    Fault(instruction, " sends a signal that may overtake earlier copies");
  }
  std::atomic_thread_fence(std::memory_order_release);
  std::memcpy(to, in, bytes);
}

inline size_t WholeBlocks(size_t bytes) {
  if (bytes % kBlockBytes) Fault("DataCopy would round ", bytes, " bytes down to a multiple of 32");
  return bytes;
}

}  // namespace ascendc_model

namespace AscendC {

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t count) {
  model::CopyIn("DataCopy", dst.place, src.address, model::WholeBlocks(count * sizeof(T)));
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count) {
  model::CopyOut("DataCopy", dst.address, src.place, model::WholeBlocks(count * sizeof(T)));
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyExtParams& extent, const DataCopyPadExtParams<T>&) {
  model::CopyIn("DataCopyPad", dst.place, src.address, extent.blockLen);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& extent) {
  model::CopyOut("DataCopyPad", dst.address, src.place, extent.blockLen);
}

}  // namespace AscendC
