// The fused top-k/top-p filter: finds one threshold for a row, and sets all below it to -inf.
//
// Both filters ask for the greatest value from which a weight reaches a target: a count of k, or
// the share p of the mass that top-k leaves. So nothing is sorted, and ties stay together.
// One core does a whole row, in an order that depends on nothing else in the batch.
#pragma once

#include "pool.h"
#include "row_tiles.h"

namespace ais {

constexpr int32_t kMostLeaders = 1024;
constexpr int32_t kKeyBits = 32;
constexpr int32_t kBinBits = 8;
constexpr int32_t kBins = 1 << kBinBits;

template <typename T>
class TopKTopP {
 public:
  __aicore__ inline void Init(TPipe& pipe, GM_ADDR logits, GM_ADDR k, GM_ADDR p, int32_t length) {
    length_ = length;
    k_.SetGlobalBuffer(reinterpret_cast<__gm__ int32_t*>(k));
    p_.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(p));
    math_.Init(pipe);
    row_.Init(pipe, &math_, logits, length);
    pool_.Init(pipe, &math_);
  }

  __aicore__ inline void Run(int64_t rows, int64_t rowStride) {
    for (int64_t row = GetBlockIdx(); row < rows; row += GetBlockNum()) {
      row_.MoveTo(row * rowStride);
      Filter(k_.GetValue(row), p_.GetValue(row));
    }
  }

 private:
  __aicore__ inline void Filter(int32_t k, float p) {
    const bool byK = k > 0 && k < length_, byP = p < 1.0f;
    if (!byK && !byP) return;
    floor_ = peak_ = -kLargestFinite;
    mass_ = 0.0f;
    const float threshold =
        !byK ? Nucleus(p) : k <= kMostLeaders ? AmongFew(k, p) : AmongMany(k, p);
    for (row_.Rewind(); row_.Next();) {
      math_.Keep(row_.Tile().values, row_.Tile(), CMPMODE::GE, threshold);
      row_.WriteBack();
    }
  }

  // One read.
  __aicore__ inline float AmongFew(int32_t k, float p) {
    FindLeaders(k, false);
    if (!(p < 1.0f)) return floor_;
    peak_ = Greater(floor_, pool_.Peak());
    const float mass = WeighLeaders();
    return pool_.Boundary(p * mass, KeyOf(floor_), KeyOf(peak_));
  }

  // One read if the nucleus lies among the leaders, as it usually does; else up to five.
  __aicore__ inline float Nucleus(float p) {
    FindLeaders(kMostLeaders, true);
    const float target = p * mass_;
    if (WeighLeaders() >= target) return pool_.Boundary(target, KeyOf(floor_), KeyOf(peak_));
    return Search(Weighing{true, peak_}, target, -kLargestFinite);
  }

  // Up to nine reads.
  __aicore__ inline float AmongMany(int32_t k, float p) {
    const float kth = Search(Weighing{false, 0.0f}, static_cast<float>(k), -kLargestFinite);
    if (!(p < 1.0f)) return kth;
    for (row_.Rewind(); row_.Next();) AddMass(kth);
    const float target = p * mass_;
    return target > 0.0f ? Search(Weighing{true, peak_}, target, kth) : peak_;
  }

  // Leaves the count-th value in floor_, how many equal it in ties_, and those above in the pool.
  __aicore__ inline void FindLeaders(int32_t count, bool withMass) {
    ties_ = 0.0f;
    pool_.Clear();
    for (row_.Rewind(); row_.Next();) {
      if (!pool_.HasRoomFor(row_.Tile())) RaiseFloor(count);
      pool_.AddFrom(row_.Tile(), floor_);
      if (withMass) AddMass(-kLargestFinite);
    }
    RaiseFloor(count);
    pool_.Seal();
  }

  // Ties are counted, not kept, since there may be any number of them.
  __aicore__ inline void RaiseFloor(int32_t count) {
    pool_.Seal();
    pool_.Weigh(Weighing{false, 0.0f});
    const float raised = pool_.Boundary(static_cast<float>(count), KeyOf(floor_), kInfinityKey);
    if (raised > floor_) ties_ = 0.0f;
    floor_ = raised;
    ties_ += pool_.WeightFrom(floor_);
    ties_ -= static_cast<float>(pool_.KeepAbove(floor_));
  }

  __aicore__ inline float WeighLeaders() {
    pool_.Weigh(Weighing{true, peak_});
    return pool_.WeightFrom(floor_) + ties_ * math_.MassOf(floor_, peak_);
  }

  // Adds this tile to a running softmax denominator.
  __aicore__ inline void AddMass(float floor) {
    const float peak = math_.Peak(row_.Tile());
    if (peak > peak_) {
      mass_ *= math_.MassOf(peak_, peak);
      peak_ = peak;
    }
    mass_ += math_.MassFrom(row_.Tile(), floor, peak_);
  }

  // Each read narrows the keys 256-fold, so four settle any row. Once those left fit the pool,
  // the search ends there.
  __aicore__ inline float Search(const Weighing& weighing, float target, float floor) {
    int64_t low = KeyOf(floor);
    for (int32_t shift = kKeyBits - kBinBits; shift >= 0; shift -= kBinBits) {
      const int64_t width = static_cast<int64_t>(1) << shift;
      const int64_t high = Lesser(low + kBins * width - 1, kInfinityKey);
      for (int32_t bin = 0; bin <= kBins; ++bin) weightFromBin_[bin] = 0.0f;
      bool fits = true;
      pool_.Clear();
      for (row_.Rewind(); row_.Next();) {
        if (!pool_.HasRoomFor(row_.Tile())) {
          EmptyIntoBins(weighing, target, low, width);
          fits = false;
        }
        math_.Keep(row_.Tile().values, row_.Tile(), CMPMODE::LE, ValueOf(high));
        pool_.AddFrom(row_.Tile(), ValueOf(low));
      }
      if (fits) {
        pool_.Seal();
        pool_.Weigh(weighing);
        return pool_.Boundary(target, low, high);
      }
      const int32_t bin = EmptyIntoBins(weighing, target, low, width);
      if (bin < 0) break;
      target -= weightFromBin_[bin + 1];
      low += bin * width;
    }
    return ValueOf(low);
  }

  // Returns the highest bin from which the target is reached so far, or -1. Those below it can
  // no longer matter, and empty ones cost no vector work.
  __aicore__ inline int32_t EmptyIntoBins(const Weighing& weighing, float target, int64_t low,
                                          int64_t width) {
    pool_.Seal();
    pool_.Weigh(weighing);
    float weight = 0.0f;
    int64_t uncounted = KeyOf(pool_.Peak());
    int32_t bin = kBins - 1;
    for (; bin >= 0; --bin) {
      const int64_t edge = low + bin * width;
      if (uncounted >= edge) {
        weight = pool_.WeightFrom(ValueOf(edge));
        uncounted = KeyOf(pool_.PeakBelow(ValueOf(edge)));
      }
      weightFromBin_[bin] += weight;
      if (weightFromBin_[bin] >= target) break;
    }
    pool_.Clear();
    return bin;
  }

  LogitMath math_;
  RowTiles<T> row_;
  Pool pool_;
  GlobalTensor<int32_t> k_;
  GlobalTensor<float> p_;
  int32_t length_;
  float floor_, ties_, peak_, mass_;
  float weightFromBin_[kBins + 1];
};

}  // namespace ais
