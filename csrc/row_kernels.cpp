// The statistics and gradient kernels. setup.py compiles this file once per instruction set,
// with SHARDLOSS_KERNELS naming the table that it defines.
#include "formats.h"
#include "kernels.h"

namespace shardloss {
namespace {

constexpr int64_t kBlock = 1024;  // columns; a block's floats stay in the L1 cache
constexpr int kUnroll = 4;        // independent sums, which hide the latency of an addition
constexpr int64_t kStep = kUnroll * kLanes;
constexpr int64_t kPrefetchBytes = 4096;

inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Element>
Element* row_at(const Rows& rows, int64_t row) {
  return static_cast<Element*>(rows.data) + row / rows.inner * rows.outer_stride +
         row % rows.inner * rows.row_stride;
}

// Returns `count` contiguous elements and zeros up to a whole step, copied only if need be.
template <class Element>
const Element* whole_steps(const Element* source, int64_t stride, int64_t count, Element* spare) {
  if (stride == 1 && count % kStep == 0) return source;
  for (int64_t i = 0; i < count; ++i) spare[i] = source[i * stride];
  for (int64_t i = count; i % kStep; ++i) spare[i] = 0;
  return spare;
}

// Cuts the ragged end of a row into a block of its own, so that only it is copied.
inline int64_t block_length(int64_t left) {
  return left < kStep ? left : smaller(kBlock, left - left % kStep);
}

// An integer address, because it may lie past the end of the tensor.
inline void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

// Calls `body` with each flag as a type, so that what is off is not compiled into its loop.
template <bool Value>
struct Flag {
  static constexpr bool on = Value;
};

template <class Body>
void with_flags(Body body) {
  body();
}

template <class Body, class... Rest>
void with_flags(Body body, bool first, Rest... rest) {
  if (first)
    with_flags([&](auto... others) { body(Flag<true>{}, others...); }, rest...);
  else
    with_flags([&](auto... others) { body(Flag<false>{}, others...); }, rest...);
}

template <class Body>
void with_format(int dtype, Body body) {
  if (dtype == kFloat32) body(Float32{});
  if (dtype == kBFloat16) body(BFloat16{});
  if (dtype == kFloat16) body(Float16{});
}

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

// Writes the block's values, with -inf up to a whole step, and returns their maximum.
template <class Format>
float widen_block(const typename Format::Element* source, int64_t count, float* values) {
  Floats most[kUnroll];
  for (Floats& each : most) each = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kStep) {
    for (int u = 0; u < kUnroll; ++u) {
      const Floats x = Format::load(source + i + u * kLanes);
      write(values + i + u * kLanes, x);
      most[u] = at_least(x, most[u]);
    }
  }
  if (count % kStep == 0) return max_of(at_least(at_least(most[0], most[1]), at_least(most[2], most[3])));
  float top = -kInfinity;
  for (int64_t i = 0; i < count; ++i) top = values[i] > top ? values[i] : top;
  for (int64_t i = count; i % kStep; ++i) values[i] = -kInfinity;
  return top;
}

inline float squash_one(float x, float squash) { return tanh_of(splat(x) * squash)[0]; }

inline void squash_block(float* values, int64_t count, float squash) {
  for (int64_t i = 0; i < count; i += kLanes)
    write(values + i, tanh_of(read<Floats>(values + i) * squash));
  for (int64_t i = count; i % kStep; ++i) values[i] = -kInfinity;
}

// Takes a column out of the block, and returns the maximum of the others.
inline float leave_out(float* values, int64_t count, int64_t column) {
  values[column] = -kInfinity;
  Floats most = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) most = at_least(read<Floats>(values + i), most);
  return max_of(most);
}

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

template <class Format>
Sums scan_row(const typename Format::Element* row, const StatisticsCall& call, const Token& token) {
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

inline void write_checks(float* record, const Token& token, const StatisticsCall& call) {
  const Plan& plan = call.plan;
  const int64_t code = token.invalid ? plan.no_class : token.counted ? token.target + 1 : 0;
  for (int byte = 0; byte < 3; ++byte) {
    const float digit = float(((code >> 8 * byte) & 255) - 128);
    record[plan.record.digits + byte] = digit;
    record[plan.record.digits_squared] += digit * digit;
  }
  if (!token.counted || token.invalid) return;
  const float weight = call.tokens.weight ? call.tokens.weight[token.target] : 1.0f;
  const float size = __builtin_fabsf(token.gain * weight), least = float(plan.smallest_factor);
  const float factor = __builtin_log2f(size < least ? least : size);
  record[plan.record.factor] = factor;
  record[plan.record.factor_squared] = factor * factor;
}

template <class Format>
void row_statistics(const StatisticsCall& call, int64_t row) {
  const Plan& plan = call.plan;
  float* record = call.buffer + plan.records + row * plan.record_size;
  std::memset(record, 0, plan.record_size * sizeof(float));
  const Token token = token_at(call.tokens, plan, row);
  write_checks(record, token, call);
  if (!token.counted || token.invalid || plan.live == 0) return;

  const auto* logits = row_at<const typename Format::Element>(call.logits, row);
  const int64_t column = token.target - plan.start;
  if (column >= 0 && column < plan.live) {
    typename Format::Element one[kLanes] = {logits[column * call.logits.stride]};
    const float x = Format::load(one)[0];
    record[plan.record.picked] = plan.squash != 0 ? squash_one(x, float(plan.squash)) : x;
  }
  const Sums sums = scan_row<Format>(logits, call, token);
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
  if (stride == 1)
    std::memset(out + live, 0, (plan.width - live) * sizeof(Element));
  else
    for (int64_t column = live; column < plan.width; ++column) out[column * stride] = 0;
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

const Kernels SHARDLOSS_KERNELS = {statistics, gradient};

}  // namespace shardloss
