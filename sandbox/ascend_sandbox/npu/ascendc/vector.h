// Vector instructions, in the forms that take a count of elements.
#pragma once

#include <functional>
#include <type_traits>

#include "numbers.h"
#include "tensors.h"

namespace ascendc_model {

template <typename T, typename... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);

// Issues one vector instruction and resolves its operands.
class Instruction {
 public:
  Instruction(const char* name, int64_t count)
      : name_(name), count_(count), core_(Issue(kVector, name)) {
    if (count < 1) Fault(name, " is given the count ", count);
  }

  // Of the types that A2 and A3 take, only float is computed here.
  template <typename T, typename... Legal>
  void RequireFloat() const {
    if (!kIsOneOf<T, float, Legal...>) Fault(name_, " does not take this data type on A2 or A3");
    if (!std::is_same_v<T, float>) Fault(name_, " is modelled only for float");
  }

  template <typename T>
  const T* In(const Place& place) {
    source_ = place;
    sourceBytes_ = count_ * sizeof(T);
    return reinterpret_cast<const T*>(core_.Read(place, sourceBytes_));
  }

  const uint8_t* Bits(const Place& place) { return core_.Read(place, (count_ + 7) / 8); }

  template <typename T>
  T* Out(const Place& place, size_t count) {
    const size_t bytes = count * sizeof(T);
    const bool overlaps = place.buffer == source_.buffer &&
                          place.offset < source_.offset + sourceBytes_ &&
                          source_.offset < place.offset + bytes;
    if (overlaps && (place.offset != source_.offset || bytes != sourceBytes_)) {
      Fault(name_, " has operands that partly overlap");
    }
    return reinterpret_cast<T*>(core_.Write(place, bytes));
  }

 private:
  const char* name_;
  size_t count_, sourceBytes_ = 0;
  Core& core_;
  Place source_;
};

template <typename T, typename... Legal, typename Function>
void Map(const char* name, const Place& dst, const Place& src, int32_t count, Function function) {
  Instruction instruction(name, count);
  instruction.RequireFloat<T, Legal...>();
  if constexpr (std::is_same_v<T, float>) {
    const float* in = instruction.In<float>(src);
    std::transform(in, in + count, instruction.Out<float>(dst, count), function);
  }
}

// As documented for A2 and A3: a tree within each repeat, then the repeats in order.
template <typename T, typename Function>
void Reduce(const char* name, const Place& dst, const Place& src, const Place& work, int32_t count,
            size_t workPerRepeat, float neutral, Function combine) {
  constexpr int32_t kWidth = kRepeatBytes / sizeof(float);
  Instruction instruction(name, count);
  instruction.RequireFloat<T, half>();
  const float* in = instruction.In<float>(src);
  float result = neutral;
  for (int32_t start = 0; start < count; start += kWidth) {
    float level[kWidth];
    std::fill_n(level, kWidth, neutral);
    std::copy_n(in + start, std::min(kWidth, count - start), level);
    for (int32_t width = kWidth / 2; width > 0; width /= 2) {
      for (int32_t i = 0; i < width; ++i) level[i] = combine(level[i], level[i + width]);
    }
    result = combine(result, level[0]);
  }
  const size_t partials = workPerRepeat * ((count + kWidth - 1) / kWidth);
  instruction.Out<float>(work, partials);
  work.buffer->Forget(work.offset, partials * sizeof(float));
  *instruction.Out<float>(dst, 1) = result;
}

template <typename Comparison>
void MarkBits(uint8_t* out, const float* in, float bound, uint32_t count, Comparison passes) {
  for (uint32_t byte = 0; byte < count / 8; ++byte) {
    unsigned bits = 0;
    for (int bit = 0; bit < 8; ++bit) bits |= unsigned{passes(in[byte * 8 + bit], bound)} << bit;
    out[byte] = static_cast<uint8_t>(bits);
  }
}

inline bool IsSet(const uint8_t* bits, uint32_t index) { return bits[index / 8] >> index % 8 & 1; }

}  // namespace ascendc_model

namespace AscendC {

enum class CMPMODE { LT, GT, LE, GE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE };
enum class RoundMode { CAST_NONE, CAST_RINT };

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, int32_t count) {
  model::Instruction instruction("Duplicate", count);
  if (sizeof(T) != 2 && sizeof(T) != 4) {
    model::Fault("Duplicate does not take this data type on A2 or A3");
  }
  std::fill_n(instruction.Out<T>(dst.place, count), count, value);
}

template <typename T>
void Adds(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, int32_t count) {
  model::Map<T, half, int16_t, int32_t>("Adds", dst.place, src.place, count,
                                        [scalar](auto x) { return x + scalar; });
}

template <typename T>
void Muls(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, int32_t count) {
  model::Map<T, half, int16_t, int32_t>("Muls", dst.place, src.place, count,
                                        [scalar](auto x) { return x * scalar; });
}

template <typename T>
void Mins(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, int32_t count) {
  model::Map<T, half, int16_t, int32_t>("Mins", dst.place, src.place, count,
                                        [scalar](auto x) { return x > scalar ? scalar : x; });
}

template <typename T>
void Exp(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count) {
  model::Map<T, half>("Exp", dst.place, src.place, count, [](float x) { return std::exp(x); });
}

template <typename To, typename From>
void Cast(const LocalTensor<To>& dst, const LocalTensor<From>& src, RoundMode mode,
          uint32_t count) {
  constexpr bool widens = std::is_same_v<To, float> && model::kIsOneOf<From, half, bfloat16_t>;
  constexpr bool narrows = std::is_same_v<From, float> && model::kIsOneOf<To, half, bfloat16_t>;
  static_assert(widens || narrows, "Cast is modelled only between float and the 16-bit floats");
  model::Instruction instruction("Cast", count);
  if (widens ? mode != RoundMode::CAST_NONE
             : std::is_same_v<To, bfloat16_t> && mode == RoundMode::CAST_NONE) {
    model::Fault("Cast does not take this rounding mode for these data types");
  }
  const From* in = instruction.In<From>(src.place);
  To* out = instruction.Out<To>(dst.place, count);
  for (uint32_t i = 0; i < count; ++i) {
    if constexpr (widens) {
      out[i] = model::Widen(in[i]);
    } else {
      model::Narrow(in[i], out[i]);
    }
  }
}

template <typename T>
void Compares(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src, T bound, CMPMODE mode,
              uint32_t count) {
  model::Instruction instruction("Compares", count);
  instruction.RequireFloat<T, half, int32_t>();
  if (count * sizeof(T) % model::kRepeatBytes) {
    model::Fault("Compares needs a multiple of 256 bytes, not ", count * sizeof(T));
  }
  if constexpr (std::is_same_v<T, float>) {
    const float* in = instruction.In<float>(src.place);
    uint8_t* out = instruction.Out<uint8_t>(dst.place, count / 8);
    if (mode == CMPMODE::LT) model::MarkBits(out, in, bound, count, std::less<float>());
    if (mode == CMPMODE::GT) model::MarkBits(out, in, bound, count, std::greater<float>());
    if (mode == CMPMODE::LE) model::MarkBits(out, in, bound, count, std::less_equal<float>());
    if (mode == CMPMODE::GE) model::MarkBits(out, in, bound, count, std::greater_equal<float>());
  }
}

template <typename T>
void Select(const LocalTensor<T>& dst, const LocalTensor<uint8_t>& mask, const LocalTensor<T>& src,
            T otherwise, SELMODE, uint32_t count) {
  model::Instruction instruction("Select", count);
  instruction.RequireFloat<T, half>();
  const uint8_t* bits = instruction.Bits(mask.place);
  const T* in = instruction.In<T>(src.place);
  T* out = instruction.Out<T>(dst.place, count);
  for (uint32_t i = 0; i < count; ++i) {
    // Indexing, because a branch on random bits is several times slower.
    const T choices[] = {otherwise, in[i]};
    out[i] = choices[model::IsSet(bits, i)];
  }
}

struct GatherMaskParams {
  GatherMaskParams(uint8_t blockStride, uint16_t repeats, uint16_t, uint8_t) {
    if (blockStride != 1 || repeats != 1) model::Fault("GatherMask is modelled for one repeat");
  }
};

template <typename T, typename U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& pattern,
                bool byCount, uint32_t count, const GatherMaskParams&, uint64_t& kept) {
  model::Instruction instruction("GatherMask", count);
  if (!model::kIsOneOf<U, uint16_t, uint32_t> || sizeof(T) != sizeof(U)) {
    model::Fault("GatherMask does not take this data type on A2 or A3");
  }
  if (!byCount) model::Fault("GatherMask is modelled only in counter mode");
  const uint8_t* bits = instruction.Bits(pattern.place);
  const T* in = instruction.In<T>(src.place);
  kept = 0;
  for (uint32_t i = 0; i < count; ++i) kept += model::IsSet(bits, i);
  T* out = instruction.Out<T>(dst.place, kept);
  for (uint32_t i = 0; i < count; ++i) {
    if (model::IsSet(bits, i)) *out++ = in[i];
  }
  // Nothing is promised of what follows the kept elements.
  dst.place.buffer->Forget(dst.place.offset + kept * sizeof(T), (count - kept) * sizeof(T));
}

template <typename T>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work,
               int32_t count) {
  model::Reduce<T>("ReduceSum", dst.place, src.place, work.place, count, 1, 0.0f,
                   std::plus<float>());
}

template <typename T>
void ReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& work,
               int32_t count, bool withIndex) {
  if (withIndex) model::Fault("ReduceMax is modelled only without the index");
  model::Reduce<T>("ReduceMax", dst.place, src.place, work.place, count, 2, -INFINITY,
                   [](float a, float b) { return b > a || b != b ? b : a; });
}

}  // namespace AscendC
