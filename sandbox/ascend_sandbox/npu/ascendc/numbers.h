// The 16-bit floats. As on a chip's scalar unit, they have no arithmetic.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

struct half {
  uint16_t bits;
};

struct bfloat16_t {
  uint16_t bits;
};

namespace ascendc_model {

inline float Widen(bfloat16_t number) {
  const uint32_t bits = static_cast<uint32_t>(number.bits) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline float Widen(half number) {
  const int exponent = number.bits >> 10 & 0x1F, fraction = number.bits & 0x3FF;
  const float magnitude = exponent == 0x1F ? (fraction ? NAN : INFINITY)
                          : exponent == 0  ? fraction * 0x1p-24f
                                           : (fraction | 0x400) * 0x1p-25f * (1 << exponent);
  return number.bits >> 15 ? -magnitude : magnitude;
}

// Both round to the nearest, and to even at a tie.
inline void Narrow(float value, bfloat16_t& out) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  out.bits = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline void Narrow(float value, half& out) {
  const float magnitude = std::fabs(value);
  int bits = std::isnan(value) ? 0x7E00 : 0x7C00;
  if (magnitude < 65520.0f) {
    const int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
    const float significand = std::rint(std::ldexp(magnitude, 10 - exponent));
    bits = ((exponent + 14) << 10) + static_cast<int>(significand);
  }
  out.bits = static_cast<uint16_t>(bits | std::signbit(value) << 15);
}

}  // namespace ascendc_model
