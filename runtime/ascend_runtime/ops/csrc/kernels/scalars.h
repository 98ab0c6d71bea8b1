// Scalar helpers, since a kernel has no standard library.
#pragma once

#include "kernel_operator.h"

namespace ais {

template <typename T>
__aicore__ inline T Lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
__aicore__ inline T Greater(T a, T b) {
  return b > a ? b : a;
}

__aicore__ inline int32_t RoundUp(int32_t count, int32_t unit) {
  return (count + unit - 1) / unit * unit;
}

// Keys number the floats in order, with one key for both zeros, so a search over them is exact.
constexpr int64_t kInfinityKey = 0x7F800000;
constexpr float kLargestFinite = 3.40282347e38f;

union FloatBits {
  float value;
  uint32_t bits;
};

__aicore__ inline int64_t KeyOf(float value) {
  FloatBits number;
  number.value = value;
  const int64_t magnitude = number.bits & 0x7FFFFFFFu;
  return number.bits >> 31 ? -magnitude : magnitude;
}

__aicore__ inline float ValueOf(int64_t key) {
  FloatBits number;
  number.bits = key < 0 ? static_cast<uint32_t>(-key) | 0x80000000u : static_cast<uint32_t>(key);
  return number.value;
}

__aicore__ inline float MinusInfinity() { return ValueOf(-kInfinityKey); }

}  // namespace ais
