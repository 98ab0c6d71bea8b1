// Vector steps on logits in the unified buffer. A place that holds no token holds -inf.
#pragma once

#include "order.h"
#include "scalars.h"

namespace ais {

constexpr int32_t kFloatsPerBlock = 8;
constexpr int32_t kFloatsPerRepeat = 64;
constexpr int32_t kLongestSpan = 8192;

// `count` is a multiple of kFloatsPerRepeat, as comparing needs.
struct Span {
  LocalTensor<float> values;
  int32_t count;
};

class LogitMath {
 public:
  __aicore__ inline void Init(TPipe& pipe) {
    pipe.InitBuffer(marksBuffer_, kLongestSpan / 8);
    pipe.InitBuffer(scratchBuffer_, kLongestSpan * sizeof(float));
    pipe.InitBuffer(partialsBuffer_, 2 * kLongestSpan / kFloatsPerRepeat * sizeof(float));
    pipe.InitBuffer(resultBuffer_, kFloatsPerBlock * sizeof(float));
    marks_ = marksBuffer_.Get<uint8_t>();
    scratch_ = scratchBuffer_.Get<float>();
    partials_ = partialsBuffer_.Get<float>();
    result_ = resultBuffer_.Get<float>();
  }

  __aicore__ inline void Fill(const LocalTensor<float>& out, float value, int32_t count) {
    Duplicate(out, value, count);
    Settle();
  }

  // What fails the comparison, as NaN always does, becomes -inf.
  __aicore__ inline void Keep(const LocalTensor<float>& out, const Span& span, CMPMODE mode,
                              float bound) {
    Mark(span, mode, bound);
    Choose(out, span.values, MinusInfinity(), span.count);
  }

  // Packs what passes the comparison at the start of `out`, and returns how many that is.
  __aicore__ inline int32_t Pack(const LocalTensor<float>& out, const Span& span, CMPMODE mode,
                                 float bound) {
    Mark(span, mode, bound);
    uint64_t packed = 0;
    GatherMask(out, span.values, marks_.ReinterpretCast<uint32_t>(), true,
               static_cast<uint32_t>(span.count), GatherMaskParams(1, 1, 8, 8), packed);
    Settle();
    return static_cast<int32_t>(packed);
  }

  __aicore__ inline float Peak(const Span& span) {
    ReduceMax(result_, span.values, partials_, span.count, false);
    return Result();
  }

  __aicore__ inline float PeakBelow(const Span& span, float bound) {
    Keep(scratch_, span, CMPMODE::LT, bound);
    return Peak(Span{scratch_, span.count});
  }

  // The sum of `weights` at the places where the span holds `bound` or more.
  __aicore__ inline float SumFrom(const Span& span, const LocalTensor<float>& weights,
                                  float bound) {
    Mark(span, CMPMODE::GE, bound);
    Choose(scratch_, weights, 0.0f, span.count);
    ReduceSum(result_, scratch_, partials_, span.count);
    return Result();
  }

  // exp(value - peak). Clamping gives +inf the mass 1, where inf - inf would be NaN.
  __aicore__ inline void Masses(const LocalTensor<float>& out, const LocalTensor<float>& values,
                                int32_t count, float peak) {
    Mins(out, values, kLargestFinite, count);
    Settle();
    Adds(out, out, -Lesser(peak, kLargestFinite), count);
    Settle();
    Exp(out, out, count);
    Settle();
  }

  __aicore__ inline float MassOf(float value, float peak) {
    Fill(result_, value, kFloatsPerBlock);
    Masses(result_, result_, kFloatsPerBlock, peak);
    return Result();
  }

  __aicore__ inline float MassFrom(const Span& span, float bound, float peak) {
    Masses(scratch_, span.values, span.count, peak);
    return SumFrom(span, scratch_, bound);
  }

 private:
  __aicore__ inline void Mark(const Span& span, CMPMODE mode, float bound) {
    Compares(marks_, span.values, bound, mode, static_cast<uint32_t>(span.count));
    Settle();
  }

  __aicore__ inline void Choose(const LocalTensor<float>& out, const LocalTensor<float>& marked,
                                float otherwise, int32_t count) {
    Select(out, marks_, marked, otherwise, SELMODE::VSEL_TENSOR_SCALAR_MODE,
           static_cast<uint32_t>(count));
    Settle();
  }

  __aicore__ inline float Result() {
    Await<HardEvent::V_S>();
    return result_.GetValue(0);
  }

  TBuf<TPosition::VECCALC> marksBuffer_, scratchBuffer_, partialsBuffer_, resultBuffer_;
  LocalTensor<uint8_t> marks_;
  LocalTensor<float> scratch_, partials_, result_;
};

}  // namespace ais
