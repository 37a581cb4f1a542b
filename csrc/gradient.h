// The gradient of a block of a row.
#pragma once

#include "rows.h"

namespace shardloss {
namespace {

// grad = (2^power * (on_exp + on_power * power) - on_class * w) * v'
// The target has an `on_exp` of its own, and `at_target` is added inside the brackets.
struct Coefficients {
  float max_logit, rate, tanh_scale, on_exp, on_power, on_class, target_on_exp, at_target;
};

inline Coefficients coefficients_at(const Call& call, int64_t row, float scale) {
  const Plan& plan = call.plan;
  const auto& at = plan.saved;
  const float* saved = call.saved + row * at.size;
  const double chain = plan.tanh_scale != 0 ? scale * plan.tanh_scale : scale, sum_exp = saved[at.sum_exp];
  const auto upstream = [&](Strided of) { return of.data ? of.data[row * of.stride] * chain : 0.0; };
  const double divisor = call.upstream.totals ? call.upstream.totals[plan.totals.weight] : 1.0f;
  const double of_value = upstream(call.upstream.value) / divisor;
  const double of_entropy = upstream(call.upstream.entropy);
  const double on_all = upstream(call.upstream.logsumexp) - of_entropy * saved[at.excess];
  return {saved[at.max_logit],
          scale * kLog2E,
          float(plan.tanh_scale),
          float((of_value * saved[at.on_softmax] + on_all) / sum_exp),
          float(-of_entropy / (sum_exp * kLog2E)),
          float(of_value * plan.smoothing / double(plan.classes)),
          float(on_all / sum_exp),
          float(of_value * saved[at.at_target])};
}

// Works in whole vectors. `target` counts from the block's first column, and may lie outside.
template <class Format, class Out, bool kSoftcap, bool kEntropy, bool kSmoothing>
void gradient_block(const typename Format::Element* source, typename Out::Element* destination,
                    int64_t count, const float* weight, int64_t target, const Coefficients c) {
  const auto step = [&](int64_t i, auto holds_target) {
    Floats v = Format::load(source + i);
    if (kSoftcap) v = tanh_of(v * c.tanh_scale);
    const Floats power = at_least(splat(kSmallestPower), (v - c.max_logit) * c.rate);
    Floats factor = splat(c.on_exp);
    if (holds_target.on) factor[target - i] = c.target_on_exp;
    Floats grad = exp2_nonpositive(power) * (kEntropy ? factor + c.on_power * power : factor);
    if (kSmoothing) grad -= weight ? c.on_class * read<Floats>(weight + i) : splat(c.on_class);
    if (holds_target.on) grad[target - i] += c.at_target;
    if (kSoftcap) grad *= 1.0f - v * v;
    Out::store(destination + i, grad);
  };
  const auto plain = [&](int64_t from, int64_t to) {
    for (int64_t i = from; i < to; i += kLanes) {
      prefetch(source + i, kPrefetchBytes);
      step(i, Flag<false>{});
    }
  };
  if (target < 0 || target >= count) return plain(0, count);
  const int64_t special = target - target % kLanes;
  plain(0, special);
  step(special, Flag<true>{});
  plain(special + kLanes, count);
}

}  // namespace
}  // namespace shardloss
