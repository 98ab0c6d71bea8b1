// Passes over one row of logits in global memory, a tile at a time, as floats.
#pragma once

#include "logit_math.h"

namespace ais {

constexpr int32_t kTile = 4096;

template <typename T>
class RowTiles {
 public:
  __aicore__ inline void Init(TPipe& pipe, LogitMath* math, GM_ADDR logits, int32_t length) {
    math_ = math;
    length_ = length;
    logits_.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(logits));
    pipe.InitBuffer(arriving_, 2, kTile * sizeof(T));
    pipe.InitBuffer(leaving_, 2, kTile * sizeof(T));
    pipe.InitBuffer(tileBuffer_, kTile * sizeof(float));
    tile_.values = tileBuffer_.Get<float>();
  }

  __aicore__ inline void MoveTo(int64_t rowStart) { rowStart_ = rowStart; }

  // Starts a pass, which must run until Next returns false.
  __aicore__ inline void Rewind() {
    start_ = -kTile;
    Fetch(0);
  }

  __aicore__ inline bool Next() {
    start_ += kTile;
    if (start_ >= length_) return false;
    if (start_ + kTile < length_) Fetch(start_ + kTile);
    const int32_t count = CountAt(start_);
    tile_.count = RoundUp(count, kFloatsPerRepeat);
    if (count != tile_.count) math_->Fill(tile_.values, MinusInfinity(), tile_.count);
    LocalTensor<T> stored = arriving_.template DeQue<T>();
    Convert(tile_.values, stored, RoundMode::CAST_NONE, count);
    arriving_.FreeTensor(stored);
    math_->Keep(tile_.values, tile_, CMPMODE::GE, -kLargestFinite);
    return true;
  }

  // NaN has become -inf in it.
  __aicore__ inline const Span& Tile() const { return tile_; }

  __aicore__ inline void WriteBack() {
    const int32_t count = CountAt(start_);
    LocalTensor<T> stored = leaving_.template AllocTensor<T>();
    Convert(stored, tile_.values, RoundMode::CAST_RINT, count);
    leaving_.EnQue(stored);
    stored = leaving_.template DeQue<T>();
    DataCopyPad(logits_[rowStart_ + start_], stored, Extent(count));
    leaving_.FreeTensor(stored);
  }

 private:
  __aicore__ inline int32_t CountAt(int32_t start) const { return Lesser(kTile, length_ - start); }

  __aicore__ inline DataCopyExtParams Extent(int32_t count) const {
    return DataCopyExtParams(1, static_cast<uint32_t>(count * sizeof(T)), 0, 0, 0);
  }

  __aicore__ inline void Fetch(int32_t start) {
    LocalTensor<T> stored = arriving_.template AllocTensor<T>();
    DataCopyPad(stored, logits_[rowStart_ + start], Extent(CountAt(start)),
                DataCopyPadExtParams<T>());
    arriving_.EnQue(stored);
  }

  // Exact both ways, since every value came from a T.
  template <typename To, typename From>
  __aicore__ inline void Convert(const LocalTensor<To>& out, const LocalTensor<From>& in,
                                 RoundMode mode, int32_t count) {
    if constexpr (sizeof(To) == sizeof(From)) {
      Muls(out, in, 1.0f, count);
    } else {
      Cast(out, in, mode, static_cast<uint32_t>(count));
    }
    Settle();
  }

  LogitMath* math_;
  GlobalTensor<T> logits_;
  TQue<TPosition::VECIN, 2> arriving_;
  TQue<TPosition::VECOUT, 1> leaving_;
  TBuf<TPosition::VECCALC> tileBuffer_;
  Span tile_;
  int64_t rowStart_;
  int32_t length_, start_;
};

}  // namespace ais
