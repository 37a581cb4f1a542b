// The divergences' kernels, compiled once per instruction set like row_kernels.cpp. Q is the
// student and P the teacher; shardloss/_backends/reference/pairs.py has the formulas.
#include "rows.h"

namespace shardloss {
namespace {

// One block at a time of a row in any format.
class Reader {
 public:
  Reader(const Rows& rows, double tanh_scale, int64_t row)
      : rows_(rows), tanh_scale_(float(tanh_scale)), row_(row) {}

  // Fills `values`, with -inf for the target and up to a whole step, and returns their maximum.
  float load(int64_t column, int64_t count, int64_t target) {
    float top = 0;
    with_format(rows_.dtype, [&](auto format) {
      using Element = typename decltype(format)::Element;
      alignas(64) Element spare[kBlock];
      const Element* source = row_at<const Element>(rows_, row_) + column * rows_.stride;
      top = widen_block<decltype(format)>(whole_steps(source, rows_.stride, count, spare), count, values);
      source_ = source, size_ = sizeof(Element);
    });
    if (tanh_scale_ != 0) softcap_block(values, count, tanh_scale_), top = softcap_one(top, tanh_scale_);
    if (target < 0 || target >= count) return top;
    picked = values[target];
    return leave_out(values, count, target);
  }

  Floats gap(int64_t i, float max_logit) const { return read<Floats>(values + i) - max_logit; }
  // The next block is fetched from memory behind the arithmetic.
  void fetch_ahead(int64_t i) const { prefetch(source_, i * size_ + kPrefetchBytes); }

  alignas(64) float values[kBlock];
  float picked = 0;

 private:
  const Rows& rows_;
  const float tanh_scale_;
  const int64_t row_;
  const void* source_ = nullptr;
  int64_t size_ = 0;
};

struct Pair {
  Reader q, p;
  Pair(const Call& call, int64_t row)
      : q(call.logits, call.plan.tanh_scale, row),
        p(call.teacher, call.plan.soft.teacher_tanh_scale, row) {}
  void fetch_ahead(int64_t i) const { q.fetch_ahead(i), p.fetch_ahead(i); }
};

inline Floats exp_of(Floats gap, float scale) {
  return exp2_nonpositive(at_least(splat(kSmallestPower), gap * (scale * kLog2E)));
}

// A term of a slot's `cross`.
struct Apart {
  float of_student, of_teacher;
  explicit Apart(const Plan& plan)
      : of_student(float(plan.cross_scale)),
        of_teacher(float(plan.soft.teacher_scale / plan.soft.scale * plan.cross_scale)) {}
  Floats operator()(Floats gap, Floats teacher_gap) const {
    return gap * of_student - teacher_gap * of_teacher;
  }
};

struct Sums {
  float max_logit = kLowest, teacher_max = kLowest;
  double sum_exp = 0, soft_sum_exp = 0, teacher_sum_exp = 0, cross = 0;

  void raise_maxima(float top, float teacher_top, const Plan& plan) {
    if (top <= max_logit && teacher_top <= teacher_max) return;
    const float higher = top > max_logit ? top : max_logit;
    const float teacher_higher = teacher_top > teacher_max ? teacher_top : teacher_max;
    const double drop = double(max_logit) - higher, teacher_drop = double(teacher_max) - teacher_higher;
    const double keep = __builtin_exp(drop * plan.soft.scale);
    const double teacher_keep = __builtin_exp(teacher_drop * plan.soft.teacher_scale);
    sum_exp *= __builtin_exp(drop * plan.scale), soft_sum_exp *= keep, teacher_sum_exp *= teacher_keep;
    const bool reverse = plan.soft.beta != 0;
    const double under = reverse ? soft_sum_exp : teacher_sum_exp;
    const double apart = (drop - plan.soft.teacher_scale / plan.soft.scale * teacher_drop) * plan.cross_scale;
    cross = under > 0 ? cross * (reverse ? keep : teacher_keep) + under * apart : 0;
    max_logit = higher, teacher_max = teacher_higher;
  }
};

template <bool kReverse, bool kSecondScale>
void add_block(const Pair& pair, int64_t count, const Plan& plan, Sums& sums) {
  const float scale = float(plan.soft.scale), teacher_scale = float(plan.soft.teacher_scale);
  const float hard_scale = float(plan.scale);
  const Apart apart(plan);
  const float max_logit = sums.max_logit, teacher_max = sums.teacher_max;
  Floats sum_exp = {}, soft_sum_exp = {}, teacher_sum_exp = {}, cross = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    pair.fetch_ahead(i);
    const Floats gap = pair.q.gap(i, max_logit), teacher_gap = pair.p.gap(i, teacher_max);
    const Floats q = exp_of(gap, scale), p = exp_of(teacher_gap, teacher_scale), under = kReverse ? q : p;
    soft_sum_exp += q, teacher_sum_exp += p;
    if (kSecondScale) sum_exp += exp_of(gap, hard_scale);
    cross += under * (under > 0 ? apart(gap, teacher_gap) : Floats{});
  }
  sums.sum_exp += sum_of(kSecondScale ? sum_exp : soft_sum_exp);
  sums.soft_sum_exp += sum_of(soft_sum_exp);
  sums.teacher_sum_exp += sum_of(teacher_sum_exp);
  sums.cross += sum_of(cross);
}

void row_statistics(const Call& call, int64_t row) {
  const Plan& plan = call.plan;
  float* record = call.result + plan.records + row * plan.record_size;
  const Token token = token_at(call.targets, plan, row);
  open_record(record, token, call.targets, plan);
  if (!token.counted || token.invalid || plan.valid_width == 0) return;

  Pair pair(call, row);
  Sums sums;
  for (int64_t column = 0, count; column < plan.valid_width; column += count) {
    count = block_length(plan.valid_width - column);
    const int64_t target = token.target - plan.start - column;
    sums.raise_maxima(pair.q.load(column, count, target), pair.p.load(column, count, target), plan);
    const auto add = [&](auto reverse, auto second) { add_block<reverse.on, second.on>(pair, count, plan, sums); };
    with_flags(add, plan.soft.beta != 0, plan.scale != plan.soft.scale);
  }
  record[plan.record.picked] = pair.q.picked;
  record[plan.tail] = pair.p.picked;
  const auto& at = plan.slot;
  float* slot = record + plan.record.slots + plan.rank * plan.parts * at.size;
  slot[at.max_logit] = sums.max_logit;
  slot[at.sum_exp] = float(sums.sum_exp);
  slot[at.soft_sum_exp] = float(sums.soft_sum_exp);
  slot[at.teacher_max] = sums.teacher_max;
  slot[at.teacher_sum_exp] = float(sums.teacher_sum_exp);
  slot[at.cross] = float(sums.cross);
}

// A row's two distributions, once their normalisers are known.
struct Normalised {
  float max_logit, teacher_max, share, teacher_share, shift, scale, teacher_scale;
  float beta, one_minus_beta, farthest, ratio_scale;
  Apart apart;

  Normalised(const Plan& plan, const float* saved)
      : max_logit(saved[plan.pair_saved.max_logit]),
        teacher_max(saved[plan.pair_saved.teacher_max]),
        share(saved[plan.pair_saved.share]),
        teacher_share(saved[plan.pair_saved.teacher_share]),
        shift(saved[plan.pair_saved.shift]),
        scale(float(plan.soft.scale)),
        teacher_scale(float(plan.soft.teacher_scale)),
        beta(float(plan.soft.beta)),
        one_minus_beta(float(plan.soft.one_minus_beta)),
        farthest(float(plan.farthest)),
        ratio_scale(float(plan.soft.scale / plan.cross_scale)),
        apart(plan) {}

  // `at_least` keeps the product from being fused into Q - P, which must be 0 for equal rows.
  Floats q(const Pair& pair, int64_t i) const {
    return at_least(Floats{}, exp_of(pair.q.gap(i, max_logit), scale) * share);
  }
  Floats p(const Pair& pair, int64_t i) const {
    return at_least(Floats{}, exp_of(pair.p.gap(i, teacher_max), teacher_scale) * teacher_share);
  }
  // log2 of Q and of P, both over the student's share. They order classes whose Q and P underflow.
  Floats q_power(const Pair& pair, int64_t i) const { return pair.q.gap(i, max_logit) * (scale * kLog2E); }
  Floats p_power(const Pair& pair, int64_t i) const {
    return pair.p.gap(i, teacher_max) * (teacher_scale * kLog2E) - shift * kLog2E;
  }
  // log(Q / P), kept finite. Where that changes it, Q or P is 0.
  Floats log_ratio(const Pair& pair, int64_t i) const {
    const Floats gap = at_least(splat(farthest), pair.q.gap(i, max_logit));
    const Floats teacher_gap = at_least(splat(kLowest), pair.p.gap(i, teacher_max));
    return -at_least(splat(kLowest), -(ratio_scale * apart(gap, teacher_gap) + shift));
  }
  // log(M / max(Q, P))
  Floats log_mixture(Floats ratio) const {
    const Floats smaller = exp_of((Floats)((Words)ratio | 0x80000000u), 1.0f);
    const Floats of_smaller = ratio >= 0 ? splat(beta) : splat(one_minus_beta);
    const Floats of_larger = ratio >= 0 ? splat(one_minus_beta) : splat(beta);
    // The first form is exact for equal rows, and the second keeps a small mixture's digits.
    const Floats mixture =
        smaller > 0.5f ? 1.0f + of_smaller * (smaller - 1.0f) : of_larger + of_smaller * smaller;
    return log_of(at_least(splat(1e-30f), mixture));
  }
};

inline Floats below_zero(Floats x) { return x < 0 ? x : Floats{}; }

inline Floats at_most(Floats bound, Floats x) { return bound < x ? bound : x; }
inline Floats exp2_of(Floats power) { return exp2_nonpositive(at_least(splat(kSmallestPower), power)); }

void add_jsd(const Pair& pair, int64_t count, const Normalised both, double* sums) {
  Floats of_q = {}, of_p = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    pair.fetch_ahead(i);
    const Floats ratio = both.log_ratio(pair, i), mixture = both.log_mixture(ratio);
    of_q += both.q(pair, i) * (below_zero(ratio) - mixture);
    of_p += both.p(pair, i) * (below_zero(-ratio) - mixture);
  }
  sums[0] += sum_of(of_q), sums[1] += sum_of(of_p);
}

// The acceptance measures a block's overlap from its largest term, so that float32 can hold it.
template <bool kScaled>
void add_overlap(const Pair& pair, int64_t count, const Normalised both, double* sums) {
  Floats most = splat(kLowest);
  for (int64_t i = 0; kScaled && i < count; i += kLanes)
    most = at_least(at_most(both.q_power(pair, i), both.p_power(pair, i)), most);
  const float top = max_of(most);
  Floats below = {}, above = {}, distance = {}, common = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    pair.fetch_ahead(i);
    const Floats q = both.q(pair, i), p = both.p(pair, i);
    const Floats of_q = kScaled ? both.q_power(pair, i) : q, of_p = kScaled ? both.p_power(pair, i) : p;
    const Floats is_below = of_q < of_p ? splat(1.0f) : of_q > of_p ? Floats{} : splat(0.5f);
    const Floats smaller = kScaled ? exp2_of(at_most(of_q, of_p) - top) : at_most(q, p);
    below += smaller * is_below;
    above += q * (1.0f - is_below);
    distance += (Floats)((Words)(q - p) & 0x7FFFFFFFu);
    common += smaller;
  }
  const double unit = kScaled ? __builtin_exp2(double(top)) * both.share : 1;
  sums[0] += sum_of(below) * unit, sums[1] += sum_of(above);
  sums[2] += sum_of(distance) / 2, sums[3] += sum_of(common) * unit;
}

void row_sums(const Call& call, int64_t row) {
  const Plan& plan = call.plan;
  const Token token = token_at(call.targets, plan, row);
  const Normalised both(plan, call.saved + row * plan.pair_saved.size);
  const int64_t valid_width = token.counted && !token.invalid ? plan.valid_width : 0;
  const auto add = plan.divergence == kJsd ? add_jsd : call.wide_sums ? add_overlap<true> : add_overlap<false>;
  Pair pair(call, row);
  double sums[4] = {};
  for (int64_t column = 0, count; column < valid_width; column += count) {
    count = block_length(valid_width - column);
    const int64_t target = token.target - plan.start - column;
    pair.q.load(column, count, target), pair.p.load(column, count, target);
    add(pair, count, both, sums);
  }
  for (int i = 0; i < (plan.divergence == kJsd ? 2 : 4); ++i) {
    if (call.wide_sums)
      call.wide_sums[i * call.targets.rows + row] = sums[i];
    else
      call.result[i * call.targets.rows + row] = float(sums[i]);
  }
}

struct Coefficients {
  float on_soft, on_hard, hard_scale, mean, above, exponent;
  bool softcap;
};

// The gradient replaces the teacher's values.
template <int kDivergence, bool kHard>
void gradient_block(Pair& pair, int64_t count, const Normalised both, const Coefficients c) {
  const float at_tie = (c.mean * __builtin_exp2f(c.exponent) - c.above) / 2;
  for (int64_t i = 0; i < count; i += kLanes) {
    pair.fetch_ahead(i);
    Floats grad = both.q(pair, i);
    if (kDivergence == kForwardKl) {
      grad -= both.p(pair, i);
    } else if (kDivergence == kReverseKl) {
      grad *= both.log_ratio(pair, i) - c.mean;
    } else if (kDivergence == kJsd) {
      const Floats ratio = both.log_ratio(pair, i);
      grad *= below_zero(ratio) - both.log_mixture(ratio) - c.mean;
    } else {
      const bool scaled = kDivergence == kAcceptance;
      const Floats q = scaled ? both.q_power(pair, i) : grad, p = scaled ? both.p_power(pair, i) : both.p(pair, i);
      if (scaled) grad = exp2_of(q > p ? q : q - c.exponent) * both.share;
      grad *= q > p ? splat(c.mean) : q < p ? splat(-c.above) : splat(at_tie);
    }
    grad *= c.on_soft;
    if (kHard) grad += c.on_hard * exp_of(pair.q.gap(i, both.max_logit), c.hard_scale);
    const Floats v = read<Floats>(pair.q.values + i);
    write(pair.p.values + i, c.softcap ? grad * (1.0f - v * v) : grad);
  }
}

// By divergence, without and with a cross-entropy.
constexpr void (*kGradientBlocks[][2])(Pair&, int64_t, Normalised, Coefficients) = {
    {gradient_block<kForwardKl, false>, gradient_block<kForwardKl, true>},
    {gradient_block<kJsd, false>, gradient_block<kJsd, true>},
    {gradient_block<kReverseKl, false>, gradient_block<kReverseKl, true>},
    {gradient_block<kTotalVariation, false>, gradient_block<kTotalVariation, true>},
    {gradient_block<kAcceptance, false>, gradient_block<kAcceptance, true>},
};

template <class Format>
void row_gradient(const Call& call, int64_t row) {
  using Element = typename Format::Element;
  const Plan& plan = call.plan;
  const Token token = token_at(call.targets, plan, row);
  Element* out = row_at<Element>(call.out, row);
  const int64_t valid_width = token.counted && !token.invalid ? plan.valid_width : 0, stride = call.out.stride;
  zero_rest(out, stride, valid_width, plan.width);

  const auto& at = plan.pair_saved;
  const float* saved = call.saved + row * at.size;
  double of_loss = call.upstream.value.data ? call.upstream.value.data[row * call.upstream.value.stride] : 0.0f;
  if (call.upstream.totals) of_loss /= call.upstream.totals[plan.totals.weight];
  if (plan.tanh_scale != 0) of_loss *= plan.tanh_scale;
  const bool mixture = plan.divergence == kJsd;
  const Coefficients c{
      float(of_loss * plan.soft.soft_weight * plan.soft.scale * (mixture ? plan.soft.one_minus_beta : 1)),
      float(of_loss * plan.soft.hard_weight * plan.scale * saved[at.hard_share]), float(plan.scale),
      saved[at.mean], saved[at.above], saved[at.exponent], plan.tanh_scale != 0};
  const Normalised both(plan, saved);
  Pair pair(call, row);
  alignas(64) Element spare[kBlock];
  for (int64_t column = 0, count; column < valid_width; column += count) {
    count = block_length(valid_width - column);
    const int64_t target = token.target - plan.start - column;
    pair.q.load(column, count, target), pair.p.load(column, count, target);
    kGradientBlocks[plan.divergence][plan.soft.hard_weight != 0](pair, count, both, c);
    float* grad = pair.p.values;
    if (const float v = pair.q.picked; target >= 0 && target < count)
      grad[target] = float(of_loss * saved[at.at_target] * (c.softcap ? 1.0 - double(v) * v : 1.0));
    Element* destination = stride == 1 && count % kStep == 0 ? out + column : spare;
    for (int64_t i = 0; i < count; i += kLanes) Format::store(destination + i, read<Floats>(grad + i));
    if (destination == spare)
      for (int64_t i = 0; i < count; ++i) out[(column + i) * stride] = spare[i];
  }
}

void any_row_gradient(const Call& call, int64_t row) {
  with_format(call.out.dtype, [&](auto format) { row_gradient<decltype(format)>(call, row); });
}

}  // namespace

const PairKernels SHARDLOSS_TABLE(pair_kernels_, SHARDLOSS_SET) = {
    over_rows<row_statistics>, over_rows<row_sums>, over_rows<any_row_gradient>};

}  // namespace shardloss
