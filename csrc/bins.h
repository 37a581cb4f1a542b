// The invariant sum of exponentials; shardloss/_backends/reference/bins.py explains it.
#pragma once

#include <cstdint>

namespace shardloss {
namespace {

constexpr int kBins = 3, kBinBits = 23;  // BINS and BIN_BITS in shardloss/_buffer/fields.py
constexpr int64_t kBinSize = int64_t(1) << kBinBits;
constexpr double kDeepestTerm = -100;  // as a power of two: far below the last bin
constexpr double kLargestFloatPower = 0x1p21, kLargestAlignedPower = 0x1p40;

struct Bins {
  float rate, max_logit = -__FLT_MAX__;
  int64_t digits[kBins] = {};

  explicit Bins(float scale) : rate(scale * 1.4426950408889634f) {}

  double anchor_of(float v) const {
    const double whole = __builtin_rint(double(v) * rate);
    if (!(__builtin_fabs(whole) < kLargestAlignedPower)) return whole;
    return __builtin_floor((whole + 1) / kBinBits) * kBinBits;
  }

  double anchor() const { return anchor_of(max_logit); }

  void raise_peak(float higher) {
    if (!(higher > max_logit)) return;
    const Bins old = *this;
    max_logit = higher;
    for (int64_t& each : digits) each = 0;
    add(old.digits, old.anchor());
  }

  void add_slot(const float* stored, float their_max) {
    int64_t theirs[kBins];
    for (int bin = 0; bin < kBins; ++bin)
      theirs[bin] = int64_t(stored[2 * bin]) * kBinSize + int64_t(stored[2 * bin + 1]);
    raise_peak(their_max);
    add(theirs, anchor_of(their_max));
  }

  void store(float* stored) const {
    for (int bin = 0; bin < kBins; ++bin) {
      stored[2 * bin] = float(digits[bin] >> kBinBits);
      stored[2 * bin + 1] = float(digits[bin] & (kBinSize - 1));
    }
  }

  // Measured from `max_logit`.
  double sum_exp() const {
    const double total = double(digits[0]) + (double(digits[1]) + double(digits[2]) / kBinSize) / kBinSize;
    return total * __builtin_exp2(anchor() - double(max_logit) * rate);
  }

 private:
  void add(const int64_t* theirs, double their_anchor) {
    const double drop = anchor() - their_anchor;
    for (int shift = 0; shift < kBins; ++shift)
      if (drop == shift * kBinBits)
        for (int bin = shift; bin < kBins; ++bin) digits[bin] += theirs[bin - shift];
  }
};

}  // namespace
}  // namespace shardloss
