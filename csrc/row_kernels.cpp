// The statistics and gradient kernels. setup.py compiles this file once per instruction set,
// with SHARDLOSS_SET naming the table that it defines.
#include "rows.h"

namespace shardloss {
namespace {

// A slot's fields, over the columns seen so far.
struct Sums {
  float peak = kLowest, best = -kInfinity;
  double total = 0, spread = 0, mass = 0, moment = 0;
  int64_t index = 0;

  void raise_peak(float higher, float gain) {
    const double drop = double(peak) - higher, keep = __builtin_exp(drop * gain);
    total *= keep;
    moment = moment * keep + total * drop;
    spread += mass * drop;
    peak = higher;
  }
};

// The next block is fetched from memory here, behind the arithmetic.
template <bool kEntropy, class Element>
void add_exponentials(const float* values, int64_t count, float gain, const Element* source,
                      Sums& sums) {
  const float rate = gain * kLog2E, peak = sums.peak;
  Floats total[kUnroll] = {}, moment[kUnroll] = {};
  for (int64_t i = 0; i < count; i += kStep) {
    for (size_t line = 0; line < kStep * sizeof(Element); line += 64)
      prefetch(source, i * sizeof(Element) + line + kPrefetchBytes);
    for (int u = 0; u < kUnroll; ++u) {
      const Floats gap = read<Floats>(values + i + u * kLanes) - peak;
      const Floats power = at_least(splat(kSmallestPower), gap * rate);
      const Floats exp = exp2_nonpositive(power);
      total[u] += exp;
      if (kEntropy) moment[u] += exp * power;
    }
  }
  sums.total += sum_of((total[0] + total[1]) + (total[2] + total[3]));
  if (kEntropy) sums.moment += sum_of((moment[0] + moment[1]) + (moment[2] + moment[3])) / double(rate);
}

inline void add_spread(const float* values, int64_t count, const float* weight, Sums& sums) {
  Floats spread = {}, mass = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats w = weight ? read<Floats>(weight + i) : splat(1.0f);
    spread += w * (read<Floats>(values + i) - sums.peak);
    mass += w;
  }
  sums.spread += sum_of(spread);
  sums.mass += sum_of(mass);
  for (; i < count; ++i) {
    const float w = weight ? weight[i] : 1.0f;
    sums.spread += w * (values[i] - sums.peak);
    sums.mass += w;
  }
}

// Of each whole run of `block` values.
inline void write_maxima(const float* values, int64_t count, int64_t block, float* maxima) {
  for (int64_t first = 0; first + block <= count; first += block) {
    Floats most = read<Floats>(values + first);
    for (int64_t i = kLanes; i < block; i += kLanes)
      most = at_least(read<Floats>(values + first + i), most);
    *maxima++ = max_of(most);
  }
}

template <class Format>
Sums scan_row(const typename Format::Element* row, const StatisticsCall& call, const Token& token,
              float* maxima) {
  const Plan& plan = call.plan;
  const float gain = token.gain;
  alignas(64) typename Format::Element spare[kBlock];
  alignas(64) float values[kBlock];
  Sums sums;
  for (int64_t column = 0, count; column < plan.live; column += count) {
    count = block_length(plan.live - column);
    const int64_t first = plan.start + column;
    const auto* source = row + column * call.logits.stride;
    float top = widen_block<Format>(whole_steps(source, call.logits.stride, count, spare), count, values);
    if (plan.blocks) write_maxima(values, count, plan.block, maxima + column / plan.block);
    if (plan.argmax && (top > sums.best || sums.index == 0)) {
      int64_t i = 0;
      while (i + 1 < count && values[i] != top) ++i;
      sums.best = top;
      sums.index = first + i + 1;
    }
    if (plan.squash != 0) {
      squash_block(values, count, float(plan.squash));
      top = squash_one(top, float(plan.squash));
    }
    const int64_t target = token.target - first;
    const bool holds_target = target >= 0 && target < count;
    if (holds_target) top = leave_out(values, count, target);
    if (top > sums.peak) sums.raise_peak(top, gain);
    if (plan.entropy)
      add_exponentials<true>(values, count, gain, source, sums);
    else
      add_exponentials<false>(values, count, gain, source, sums);
    if (plan.smoothing != 0) {
      const float* weight = call.tokens.weight ? call.tokens.weight + first : nullptr;
      if (holds_target) values[target] = sums.peak;  // which adds its weight, but no spread
      add_spread(values, count, weight, sums);
      if (holds_target) sums.mass -= weight ? weight[target] : 1.0f;
    }
  }
  return sums;
}

template <class Format>
void row_statistics(const StatisticsCall& call, int64_t row) {
  const Plan& plan = call.plan;
  float* record = call.buffer + plan.records + row * plan.record_size;
  const Token token = token_at(call.tokens, plan, row);
  open_record(record, token, call.tokens, plan);
  if (!token.counted || token.invalid || plan.live == 0) return;

  const auto* logits = row_at<const typename Format::Element>(call.logits, row);
  const int64_t column = token.target - plan.start;
  if (column >= 0 && column < plan.live) {
    const float x = load_one<Format>(logits + column * call.logits.stride);
    record[plan.record.picked] = plan.squash != 0 ? squash_one(x, float(plan.squash)) : x;
  }
  float* maxima = call.buffer + plan.records + call.tokens.rows * plan.record_size;
  const Sums sums = scan_row<Format>(logits, call, token, maxima + row * plan.blocks);
  const auto& at = plan.slot;
  float* slot = record + plan.record.slots + plan.rank * plan.parts * at.size;
  slot[at.peak] = sums.peak;
  slot[at.total] = float(sums.total);
  if (plan.smoothing != 0) slot[at.spread] = float(sums.spread), slot[at.mass] = float(sums.mass);
  if (plan.entropy) slot[at.moment] = float(sums.moment);
  if (plan.argmax) slot[at.best] = sums.best, slot[at.winner] = float(sums.index);
}

// grad = (2^power * (on_exp + on_power * power) - on_class * w) * v'
// The target has an `on_exp` of its own, and `at_target` is added inside the brackets.
struct Coefficients {
  float peak, rate, squash, on_exp, on_power, on_class, target_on_exp, at_target;
};

inline Coefficients coefficients_at(const GradientCall& call, int64_t row, float gain) {
  const Plan& plan = call.plan;
  const auto& at = plan.saved;
  const float* saved = call.saved + row * at.size;
  const double chain = plan.squash != 0 ? gain * plan.squash : gain, total = saved[at.total];
  const auto upstream = [&](Strided of) { return of.data ? of.data[row * of.stride] * chain : 0.0; };
  const double divisor = call.totals ? call.totals[plan.totals.weight] : 1.0f;
  const double of_value = upstream(call.of_value) / divisor;
  const double of_entropy = upstream(call.of_entropy);
  const double on_all = upstream(call.of_logsumexp) - of_entropy * saved[at.excess];
  return {saved[at.peak],
          gain * kLog2E,
          float(plan.squash),
          float((of_value * saved[at.on_softmax] + on_all) / total),
          float(-of_entropy / (total * kLog2E)),
          float(of_value * plan.smoothing / double(plan.classes)),
          float(on_all / total),
          float(of_value * saved[at.at_target])};
}

// Works in whole vectors. `target` counts from the block's first column, and may lie outside.
template <class Format, bool kSoftcap, bool kEntropy, bool kSmoothing>
void gradient_block(const typename Format::Element* source, typename Format::Element* destination,
                    int64_t count, const float* weight, int64_t target, const Coefficients c) {
  const auto step = [&](int64_t i, auto holds_target) {
    Floats v = Format::load(source + i);
    if (kSoftcap) v = tanh_of(v * c.squash);
    const Floats power = at_least(splat(kSmallestPower), (v - c.peak) * c.rate);
    Floats factor = splat(c.on_exp);
    if (holds_target.on) factor[target - i] = c.target_on_exp;
    Floats grad = exp2_nonpositive(power) * (kEntropy ? factor + c.on_power * power : factor);
    if (kSmoothing) grad -= weight ? c.on_class * read<Floats>(weight + i) : splat(c.on_class);
    if (holds_target.on) grad[target - i] += c.at_target;
    if (kSoftcap) grad *= 1.0f - v * v;
    Format::store(destination + i, grad);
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

template <class Format, bool kSoftcap, bool kEntropy, bool kSmoothing>
void row_gradient(const GradientCall& call, int64_t row) {
  using Element = typename Format::Element;
  const Plan& plan = call.plan;
  const Token token = token_at(call.tokens, plan, row);
  const Element* logits = row_at<const Element>(call.logits, row);
  Element* out = row_at<Element>(call.out, row);
  const int64_t live = token.counted && !token.invalid ? plan.live : 0, stride = call.out.stride;
  zero_rest(out, stride, live, plan.width);
  if (live == 0) return;

  const Coefficients coefficients = coefficients_at(call, row, token.gain);
  alignas(64) Element spare[kBlock];
  alignas(64) float spare_weight[kStep];
  for (int64_t column = 0, count; column < live; column += count) {
    count = block_length(live - column);
    const int64_t first = plan.start + column;
    const float* weight = kSmoothing && call.tokens.weight
                              ? whole_steps(call.tokens.weight + first, 1, count, spare_weight)
                              : nullptr;
    const Element* source =
        whole_steps(logits + column * call.logits.stride, call.logits.stride, count, spare);
    const bool direct = stride == 1 && count % kStep == 0;
    gradient_block<Format, kSoftcap, kEntropy, kSmoothing>(
        source, direct ? out + column : spare, count, weight, token.target - first, coefficients);
    if (!direct)
      for (int64_t i = 0; i < count; ++i) out[(column + i) * stride] = spare[i];
  }
}

void statistics(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const StatisticsCall*>(context);
  with_format(call.plan.dtype, [&](auto format) {
    for (int64_t row = begin; row < end; ++row) row_statistics<decltype(format)>(call, row);
  });
}

void gradient(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const GradientCall*>(context);
  with_format(call.plan.dtype, [&](auto format) {
    const auto rows = [&](auto softcap, auto entropy, auto smoothing) {
      for (int64_t row = begin; row < end; ++row)
        row_gradient<decltype(format), softcap.on, entropy.on, smoothing.on>(call, row);
    };
    with_flags(rows, call.plan.squash != 0, call.of_entropy.data != nullptr, call.plan.smoothing != 0);
  });
}

}  // namespace

const Kernels SHARDLOSS_TABLE(kernels_, SHARDLOSS_SET) = {statistics, gradient};

}  // namespace shardloss
