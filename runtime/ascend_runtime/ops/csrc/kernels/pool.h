// The logits that may still decide a threshold, kept in the unified buffer.
#pragma once

#include "logit_math.h"

namespace ais {

// Top-k gives every token the weight 1, and top-p its mass exp(logit - peak).
struct Weighing {
  bool byMass;
  float peak;
};

class Pool {
 public:
  __aicore__ inline void Init(TPipe& pipe, LogitMath* math) {
    math_ = math;
    pipe.InitBuffer(firstBuffer_, kLongestSpan * sizeof(float));
    pipe.InitBuffer(secondBuffer_, kLongestSpan * sizeof(float));
    held_.values = firstBuffer_.Get<float>();
    weights_ = secondBuffer_.Get<float>();
  }

  __aicore__ inline void Clear() { used_ = 0; }

  __aicore__ inline bool HasRoomFor(const Span& tile) const {
    return used_ + tile.count <= kLongestSpan;
  }

  __aicore__ inline void AddFrom(const Span& tile, float floor) {
    Extend(math_->Pack(held_.values[used_], tile, CMPMODE::GE, floor));
  }

  // Ends the adding. What follows needs it.
  __aicore__ inline void Seal() {
    held_.count = RoundUp(Greater(used_, 1), kFloatsPerRepeat);
    if (held_.count > used_) math_->Fill(held_.values[used_], MinusInfinity(), held_.count - used_);
  }

  __aicore__ inline float Peak() { return math_->Peak(held_); }

  __aicore__ inline float PeakBelow(float bound) { return math_->PeakBelow(held_, bound); }

  __aicore__ inline void Weigh(const Weighing& weighing) {
    if (weighing.byMass) {
      math_->Masses(weights_, held_.values, held_.count, weighing.peak);
    } else {
      math_->Fill(weights_, 1.0f, held_.count);
    }
  }

  __aicore__ inline float WeightFrom(float bound) { return math_->SumFrom(held_, weights_, bound); }

  // The greatest value between two keys from which the weight reaches `target`, or else the least.
  __aicore__ inline float Boundary(float target, int64_t low, int64_t high) {
    while (low < high) {
      const int64_t middle = high - ((high - low) >> 1);
      if (WeightFrom(ValueOf(middle)) >= target) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return ValueOf(low);
  }

  // Returns how many are left. The weights are lost, and adding may go on.
  __aicore__ inline int32_t KeepAbove(float bound) {
    const LocalTensor<float> packed = weights_;
    const int32_t count = math_->Pack(packed, held_, CMPMODE::GT, bound);
    weights_ = held_.values;
    held_.values = packed;
    Clear();
    Extend(count);
    return count;
  }

 private:
  // The next addition must start on a block, so the gap up to it is blanked.
  __aicore__ inline void Extend(int32_t added) {
    used_ += added;
    if (used_ % kFloatsPerBlock == 0) return;
    Await<HardEvent::V_S>();
    for (; used_ % kFloatsPerBlock != 0; ++used_) held_.values.SetValue(used_, MinusInfinity());
    Await<HardEvent::S_V>();
  }

  LogitMath* math_;
  TBuf<TPosition::VECCALC> firstBuffer_, secondBuffer_;
  Span held_;
  LocalTensor<float> weights_;
  int32_t used_;
};

}  // namespace ais
