// The divergences' kernels, compiled once per instruction set like row_kernels.cpp. Q is the
// student and P the teacher; shardloss/_backends/reference_pairs.py has the formulas.
#include "rows.h"

namespace shardloss {
namespace {

constexpr float kFarthest = -1e20f;  // below a peak: its exponential is 0, its differences finite

// One block at a time of a row in any format.
class Reader {
 public:
  Reader(const Rows& rows, int dtype, double squash, int64_t row)
      : rows_(rows), dtype_(dtype), squash_(float(squash)), row_(row) {}

  // Fills `values`, with -inf for the target and up to a whole step, and returns their maximum.
  float load(int64_t column, int64_t count, int64_t target) {
    float top = 0;
    with_format(dtype_, [&](auto format) {
      using Element = typename decltype(format)::Element;
      alignas(64) Element spare[kBlock];
      const Element* source = row_at<const Element>(rows_, row_) + column * rows_.stride;
      top = widen_block<decltype(format)>(whole_steps(source, rows_.stride, count, spare), count, values);
      source_ = source, size_ = sizeof(Element);
    });
    if (squash_ != 0) squash_block(values, count, squash_), top = squash_one(top, squash_);
    if (target < 0 || target >= count) return top;
    picked = values[target];
    return leave_out(values, count, target);
  }

  Floats gap(int64_t i, float peak) const { return read<Floats>(values + i) - peak; }
  // The next block is fetched from memory behind the arithmetic.
  void fetch_ahead(int64_t i) const { prefetch(source_, i * size_ + kPrefetchBytes); }

  alignas(64) float values[kBlock];
  float picked = 0;

 private:
  const Rows& rows_;
  const int dtype_;
  const float squash_;
  const int64_t row_;
  const void* source_ = nullptr;
  int64_t size_ = 0;
};

struct Pair {
  Reader q, p;
  Pair(const PairCall& call, int64_t row)
      : q(call.logits, call.plan.dtype, call.plan.squash, row),
        p(call.teacher, call.teacher_dtype, call.plan.soft.teacher_squash, row) {}
  void fetch_ahead(int64_t i) const { q.fetch_ahead(i), p.fetch_ahead(i); }
};

inline Floats exp_of(Floats gap, float gain) {
  return exp2_nonpositive(at_least(splat(kSmallestPower), gap * (gain * kLog2E)));
}

struct Sums {
  float peak = kLowest, teacher_peak = kLowest;
  double total = 0, soft_total = 0, teacher_total = 0, cross = 0;

  void raise_peaks(float top, float teacher_top, const Plan& plan) {
    if (top <= peak && teacher_top <= teacher_peak) return;
    const float higher = top > peak ? top : peak;
    const float teacher_higher = teacher_top > teacher_peak ? teacher_top : teacher_peak;
    const double drop = double(peak) - higher, teacher_drop = double(teacher_peak) - teacher_higher;
    const double keep = __builtin_exp(drop * plan.soft.gain);
    const double teacher_keep = __builtin_exp(teacher_drop * plan.soft.teacher_gain);
    total *= __builtin_exp(drop * plan.gain), soft_total *= keep, teacher_total *= teacher_keep;
    const bool reverse = plan.soft.beta != 0;
    const double under = reverse ? soft_total : teacher_total;
    const double apart = drop - plan.soft.teacher_gain / plan.soft.gain * teacher_drop;
    cross = under > 0 ? cross * (reverse ? keep : teacher_keep) + under * apart : 0;
    peak = higher, teacher_peak = teacher_higher;
  }
};

template <bool kReverse, bool kSecondGain>
void add_block(const Pair& pair, int64_t count, const Plan& plan, Sums& sums) {
  const float gain = float(plan.soft.gain), teacher_gain = float(plan.soft.teacher_gain);
  const float relative = float(plan.soft.teacher_gain / plan.soft.gain), hard_gain = float(plan.gain);
  const float peak = sums.peak, teacher_peak = sums.teacher_peak;
  Floats total = {}, soft_total = {}, teacher_total = {}, cross = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    pair.fetch_ahead(i);
    const Floats gap = pair.q.gap(i, peak), teacher_gap = pair.p.gap(i, teacher_peak);
    const Floats q = exp_of(gap, gain), p = exp_of(teacher_gap, teacher_gain), under = kReverse ? q : p;
    soft_total += q, teacher_total += p;
    if (kSecondGain) total += exp_of(gap, hard_gain);
    cross += under * (under > 0 ? gap - relative * teacher_gap : Floats{});
  }
  sums.total += sum_of(kSecondGain ? total : soft_total);
  sums.soft_total += sum_of(soft_total);
  sums.teacher_total += sum_of(teacher_total);
  sums.cross += sum_of(cross);
}

void row_statistics(const PairCall& call, int64_t row) {
  const Plan& plan = call.plan;
  float* record = call.result + plan.records + row * plan.record_size;
  const Token token = token_at(call.tokens, plan, row);
  open_record(record, token, call.tokens, plan);
  if (!token.counted || token.invalid || plan.live == 0) return;

  Pair pair(call, row);
  Sums sums;
  for (int64_t column = 0, count; column < plan.live; column += count) {
    count = block_length(plan.live - column);
    const int64_t target = token.target - plan.start - column;
    sums.raise_peaks(pair.q.load(column, count, target), pair.p.load(column, count, target), plan);
    const auto add = [&](auto reverse, auto second) { add_block<reverse.on, second.on>(pair, count, plan, sums); };
    with_flags(add, plan.soft.beta != 0, plan.gain != plan.soft.gain);
  }
  record[plan.record.picked] = pair.q.picked;
  record[plan.tail] = pair.p.picked;
  const auto& at = plan.slot;
  float* slot = record + plan.record.slots + plan.rank * plan.parts * at.size;
  slot[at.peak] = sums.peak;
  slot[at.total] = float(sums.total);
  slot[at.soft_total] = float(sums.soft_total);
  slot[at.teacher_peak] = sums.teacher_peak;
  slot[at.teacher_total] = float(sums.teacher_total);
  slot[at.cross] = float(sums.cross);
}

// A row's two distributions, once their normalisers are known.
struct Normalised {
  float peak, teacher_peak, share, teacher_share, shift, gain, teacher_gain, relative, beta;

  Normalised(const Plan& plan, const float* saved)
      : peak(saved[plan.pair_saved.peak]),
        teacher_peak(saved[plan.pair_saved.teacher_peak]),
        share(saved[plan.pair_saved.share]),
        teacher_share(saved[plan.pair_saved.teacher_share]),
        shift(saved[plan.pair_saved.shift]),
        gain(float(plan.soft.gain)),
        teacher_gain(float(plan.soft.teacher_gain)),
        relative(float(plan.soft.teacher_gain / plan.soft.gain)),
        beta(float(plan.soft.beta)) {}

  // `at_least` keeps the product from being fused into Q - P, which must be 0 for equal rows.
  Floats q(const Pair& pair, int64_t i) const {
    return at_least(Floats{}, exp_of(pair.q.gap(i, peak), gain) * share);
  }
  Floats p(const Pair& pair, int64_t i) const {
    return at_least(Floats{}, exp_of(pair.p.gap(i, teacher_peak), teacher_gain) * teacher_share);
  }
  Floats log_ratio(const Pair& pair, int64_t i) const {
    const Floats far = splat(kFarthest), teacher_gap = at_least(far, pair.p.gap(i, teacher_peak));
    return gain * (at_least(far, pair.q.gap(i, peak)) - relative * teacher_gap) + shift;
  }
  // log(M / max(Q, P))
  Floats log_mixture(Floats ratio) const {
    const Floats shrink = exp_of((Floats)((Words)ratio | 0x80000000u), 1.0f) - 1.0f;
    return log_of(at_least(splat(1e-30f), 1.0f + (ratio >= 0 ? splat(beta) : splat(1 - beta)) * shrink));
  }
};

inline Floats below_zero(Floats x) { return x < 0 ? x : Floats{}; }

void row_mixture(const PairCall& call, int64_t row) {
  const Plan& plan = call.plan;
  const Token token = token_at(call.tokens, plan, row);
  const Normalised both(plan, call.saved + row * plan.pair_saved.size);
  const int64_t live = token.counted && !token.invalid ? plan.live : 0;
  Pair pair(call, row);
  double of_q = 0, of_p = 0;
  for (int64_t column = 0, count; column < live; column += count) {
    count = block_length(live - column);
    const int64_t target = token.target - plan.start - column;
    pair.q.load(column, count, target), pair.p.load(column, count, target);
    Floats q = {}, p = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      pair.fetch_ahead(i);
      const Floats ratio = both.log_ratio(pair, i), mixture = both.log_mixture(ratio);
      q += both.q(pair, i) * (below_zero(ratio) - mixture);
      p += both.p(pair, i) * (below_zero(-ratio) - mixture);
    }
    of_q += sum_of(q), of_p += sum_of(p);
  }
  call.result[row] = float(of_q);
  call.result[call.tokens.rows + row] = float(of_p);
}

struct Coefficients {
  float on_soft, on_hard, hard_gain, mean;
  bool softcap;
};

// The gradient replaces the teacher's values.
template <bool kReverse, bool kMixture, bool kHard>
void gradient_block(Pair& pair, int64_t count, const Normalised both, const Coefficients c) {
  for (int64_t i = 0; i < count; i += kLanes) {
    pair.fetch_ahead(i);
    Floats grad = both.q(pair, i);
    if (kReverse || kMixture) {
      const Floats ratio = both.log_ratio(pair, i);
      grad *= (kMixture ? below_zero(ratio) - both.log_mixture(ratio) : ratio) - c.mean;
    } else {
      grad -= both.p(pair, i);
    }
    grad *= c.on_soft;
    if (kHard) grad += c.on_hard * exp_of(pair.q.gap(i, both.peak), c.hard_gain);
    const Floats v = read<Floats>(pair.q.values + i);
    write(pair.p.values + i, c.softcap ? grad * (1.0f - v * v) : grad);
  }
}

template <class Format>
void row_gradient(const PairCall& call, int64_t row) {
  using Element = typename Format::Element;
  const Plan& plan = call.plan;
  const Token token = token_at(call.tokens, plan, row);
  Element* out = row_at<Element>(call.out, row);
  const int64_t live = token.counted && !token.invalid ? plan.live : 0, stride = call.out.stride;
  zero_rest(out, stride, live, plan.width);

  const auto& at = plan.pair_saved;
  const float* saved = call.saved + row * at.size;
  double of_loss = call.of_loss.data ? call.of_loss.data[row * call.of_loss.stride] : 0.0f;
  of_loss *= (plan.squash != 0 ? plan.squash : 1) / (call.totals ? call.totals[plan.totals.weight] : 1);
  const bool mixture = plan.soft.beta > 0 && plan.soft.beta < 1;
  const Coefficients c{
      float(of_loss * plan.soft.soft_weight * plan.soft.gain * (mixture ? 1 - plan.soft.beta : 1)),
      float(of_loss * plan.soft.hard_weight * plan.gain * saved[at.hard_share]), float(plan.gain),
      saved[at.mean], plan.squash != 0};
  const Normalised both(plan, saved);
  Pair pair(call, row);
  alignas(64) Element spare[kBlock];
  for (int64_t column = 0, count; column < live; column += count) {
    count = block_length(live - column);
    const int64_t target = token.target - plan.start - column;
    pair.q.load(column, count, target), pair.p.load(column, count, target);
    const auto block = [&](auto reverse, auto mixed, auto hard) {
      gradient_block<reverse.on, mixed.on, hard.on>(pair, count, both, c);
    };
    with_flags(block, plan.soft.beta == 1, mixture, plan.soft.hard_weight != 0);
    float* grad = pair.p.values;
    if (const float v = pair.q.picked; target >= 0 && target < count)
      grad[target] = float(of_loss * saved[at.at_target] * (c.softcap ? 1.0 - double(v) * v : 1.0));
    Element* destination = stride == 1 && count % kStep == 0 ? out + column : spare;
    for (int64_t i = 0; i < count; i += kLanes) Format::store(destination + i, read<Floats>(grad + i));
    if (destination == spare)
      for (int64_t i = 0; i < count; ++i) out[(column + i) * stride] = spare[i];
  }
}

template <void (*kRow)(const PairCall&, int64_t)>
void over_rows(int64_t begin, int64_t end, void* call) {
  for (int64_t row = begin; row < end; ++row) kRow(*static_cast<const PairCall*>(call), row);
}

void any_row_gradient(const PairCall& call, int64_t row) {
  with_format(call.plan.dtype, [&](auto format) { row_gradient<decltype(format)>(call, row); });
}

}  // namespace

const PairKernels SHARDLOSS_TABLE(pair_kernels_, SHARDLOSS_SET) = {
    over_rows<row_statistics>, over_rows<row_mixture>, over_rows<any_row_gradient>};

}  // namespace shardloss
