// A row's sums, block by block of its values.
#pragma once

#include "bins.h"
#include "rows.h"

namespace shardloss {
namespace {

// A slot's fields, over the columns seen so far.
struct Sums {
  float max_logit = kLowest, best = -kInfinity;
  double sum_exp = 0, sum_logits = 0, sum_weights = 0, moment = 0;
  int64_t index = 0;
  Bins bins;

  explicit Sums(float scale) : bins(scale) {}

  void raise_peak(float higher, float scale) {
    const double drop = double(max_logit) - higher, keep = __builtin_exp(drop * scale);
    sum_exp *= keep;
    moment = moment * keep + sum_exp * drop;
    sum_logits += sum_weights * drop;
    max_logit = higher;
  }
};

// The next block is fetched from memory here, behind the arithmetic.
template <bool kEntropy, class Element>
void add_exponentials(const float* values, int64_t count, float scale, const Element* source,
                      Sums& sums) {
  const float rate = scale * kLog2E, max_logit = sums.max_logit;
  Floats sum_exp[kUnroll] = {}, moment[kUnroll] = {};
  for (int64_t i = 0; i < count; i += kStep) {
    for (size_t line = 0; line < kStep * sizeof(Element); line += 64)
      prefetch(source, i * sizeof(Element) + line + kPrefetchBytes);
    for (int u = 0; u < kUnroll; ++u) {
      const Floats gap = read<Floats>(values + i + u * kLanes) - max_logit;
      const Floats power = at_least(splat(kSmallestPower), gap * rate);
      const Floats exp = exp2_nonpositive(power);
      sum_exp[u] += exp;
      if (kEntropy) moment[u] += exp * power;
    }
  }
  sums.sum_exp += sum_of((sum_exp[0] + sum_exp[1]) + (sum_exp[2] + sum_exp[3]));
  if (kEntropy) sums.moment += sum_of((moment[0] + moment[1]) + (moment[2] + moment[3])) / double(rate);
}

// 2^(v * rate - anchor), whose mantissa does not depend on the anchor. The product must not be
// rounded: a fused multiply-add does that where the powers fit a float, and double does elsewhere.
template <bool kFused>
Floats term_of(Floats v, const Bins& bins, double anchor) {
  Floats fraction = {}, shifted = {};
  Words bias = Words{} + 127u;
  if constexpr (kFused) {
    const Floats rate = splat(bins.rate), origin = splat(float(anchor) + kRounder);
    shifted = at_least(origin + float(kDeepestTerm), fused(v, rate, splat(kRounder)));
    fraction = fused(v, rate, kRounder - shifted);
    bias -= (Words)origin;
  } else {
    for (int lane = 0; lane < kLanes; ++lane) {
      const double power = double(v[lane]) * bins.rate, whole = __builtin_rint(power);
      const bool vanishes = whole - anchor < kDeepestTerm;
      fraction[lane] = vanishes ? 0.0f : float(power - whole);
      shifted[lane] = float(vanishes ? kDeepestTerm : whole - anchor) + kRounder;
    }
  }
  const Floats scale = (Floats)(((Words)shifted + bias) << 23);
  return exp2m1_reduced(at_least(splat(-1.0f), fraction)) * scale + scale;
}

// Never inlined, so that every logit meets the same instructions. Returns whether none is NaN.
template <bool kFused>
__attribute__((noinline)) bool add_terms(const float* values, int64_t count, const char* source,
                                         int64_t element_size, Bins& sums) {
  constexpr float kMiddle = kRounder / kBinSize, kLow = kMiddle / kBinSize;
  const Bins bins = sums;
  const double anchor = bins.anchor();
  Words digits[kBins] = {};  // a lane adds at most 256 of them, each up to 2^22
  Floats any_nan = {};
  int64_t i = 0;
  for (; i < count; i += kLanes) {
    prefetch(source, i * element_size + kPrefetchBytes);
    const Floats term = term_of<kFused>(read<Floats>(values + i), bins, anchor);
    const Floats high = term + kRounder, rest = term - (high - kRounder);
    const Floats middle = rest + kMiddle, low = rest - (middle - kMiddle) + kLow;
    digits[0] += (Words)high, digits[1] += (Words)middle, digits[2] += (Words)low;
    any_nan += term;
  }
  const float rounders[kBins] = {kRounder, kMiddle, kLow};
  for (int bin = 0; bin < kBins; ++bin) {
    const Words own = digits[bin] - (Words)splat(rounders[bin]) * uint32_t(i / kLanes);
    for (int lane = 0; lane < kLanes; ++lane) sums.digits[bin] += int32_t(own[lane]);
  }
  return !__builtin_isnan(sum_of(any_nan));
}

// Adds at most kBlock values, of which `top` is the largest. -inf follows them up to a whole step.
template <class Element>
void add_block(const float* values, int64_t count, float top, float scale, const Element* source,
               const Plan& plan, Sums& sums) {
  if (top > sums.max_logit) sums.raise_peak(top, scale);
  if (plan.entropy)
    add_exponentials<true>(values, count, scale, source, sums);
  else if (!plan.invariant)
    add_exponentials<false>(values, count, scale, source, sums);
  if (!plan.invariant) return;
  Bins& bins = sums.bins;
  bins.raise_peak(top);
  const bool fits = kHasFma && __builtin_fabs(bins.anchor()) < kLargestFloatPower;
  const auto add = fits ? add_terms<kHasFma> : add_terms<false>;
  if (!add(values, count, reinterpret_cast<const char*>(source), sizeof(Element), bins))
    sums.sum_exp = __builtin_nan("");
}

inline void write_slot(float* record, const Sums& sums, const Plan& plan) {
  const auto& at = plan.slot;
  float* slot = record + plan.record.slots + plan.rank * plan.parts * at.size;
  const bool in_bins = plan.invariant && !__builtin_isnan(sums.sum_exp);
  slot[at.max_logit] = sums.max_logit;
  slot[at.sum_exp] = float(in_bins ? sums.bins.sum_exp() : sums.sum_exp);
  if (plan.smoothing != 0) slot[at.sum_logits] = float(sums.sum_logits), slot[at.sum_weights] = float(sums.sum_weights);
  if (plan.entropy) slot[at.moment] = float(sums.moment);
  if (plan.argmax) slot[at.best] = sums.best, slot[at.winner] = float(sums.index);
  if (in_bins) sums.bins.store(slot + at.bins);
}

}  // namespace
}  // namespace shardloss
