// The statistics and gradient kernels. setup.py compiles this file once per instruction set,
// with SHARDLOSS_SET naming the table that it defines.
#include "gradient.h"
#include "sums.h"

namespace shardloss {
namespace {

inline void add_spread(const float* values, int64_t count, const float* weight, Sums& sums) {
  Floats sum_logits = {}, sum_weights = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats w = weight ? read<Floats>(weight + i) : splat(1.0f);
    sum_logits += w * (read<Floats>(values + i) - sums.max_logit);
    sum_weights += w;
  }
  sums.sum_logits += sum_of(sum_logits);
  sums.sum_weights += sum_of(sum_weights);
  for (; i < count; ++i) {
    const float w = weight ? weight[i] : 1.0f;
    sums.sum_logits += w * (values[i] - sums.max_logit);
    sums.sum_weights += w;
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
Sums scan_row(const typename Format::Element* row, const Call& call, const Token& token,
              float* maxima) {
  const Plan& plan = call.plan;
  const float scale = token.scale;
  alignas(64) typename Format::Element spare[kBlock];
  alignas(64) float values[kBlock];
  Sums sums(scale);
  for (int64_t column = 0, count; column < plan.valid_width; column += count) {
    count = block_length(plan.valid_width - column);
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
    if (plan.tanh_scale != 0) {
      softcap_block(values, count, float(plan.tanh_scale));
      // This tanh may fall by a last bit where the logit rises.
      top = plan.invariant ? largest(values, count) : softcap_one(top, float(plan.tanh_scale));
    }
    const int64_t target = token.target - first;
    const bool holds_target = target >= 0 && target < count;
    if (holds_target) top = leave_out(values, count, target);
    add_block(values, count, top, scale, source, plan, sums);
    if (plan.smoothing != 0) {
      const float* weight = call.targets.weight ? call.targets.weight + first : nullptr;
      if (holds_target) values[target] = sums.max_logit;  // which adds its weight, but nothing to sum_logits
      add_spread(values, count, weight, sums);
      if (holds_target) sums.sum_weights -= weight ? weight[target] : 1.0f;
    }
  }
  return sums;
}

template <class Format>
void row_statistics(const Call& call, int64_t row) {
  const Plan& plan = call.plan;
  float* record = call.result + plan.records + row * plan.record_size;
  const Token token = token_at(call.targets, plan, row);
  open_record(record, token, call.targets, plan);
  if (!token.counted || token.invalid || plan.valid_width == 0) return;

  const auto* logits = row_at<const typename Format::Element>(call.logits, row);
  const int64_t column = token.target - plan.start;
  if (column >= 0 && column < plan.valid_width) {
    const float x = load_one<Format>(logits + column * call.logits.stride);
    record[plan.record.picked] = plan.tanh_scale != 0 ? softcap_one(x, float(plan.tanh_scale)) : x;
  }
  float* maxima = call.result + plan.records + call.targets.rows * plan.record_size;
  write_slot(record, scan_row<Format>(logits, call, token, maxima + row * plan.blocks), plan);
}

// An invariant sum over a support needs the very exponentials of a whole row's.
void support_statistics(const Call& call, int64_t row) {
  const Plan& plan = call.plan;
  float* record = call.result + plan.records + row * plan.record_size;
  const Token token = token_at(call.targets, plan, row);
  open_record(record, token, call.targets, plan);
  if (!token.counted || token.invalid) return;

  const auto& [starts, columns, logits, size] = call.entries;
  const int64_t end = smaller(starts[row + 1], size);
  alignas(64) float values[kBlock];
  Sums sums(token.scale);
  for (int64_t entry = starts[row] > 0 ? starts[row] : 0; entry < end;) {
    int64_t count = 0, target = -1;
    for (; entry < end && count < kBlock; ++entry) {
      if (columns[entry] == plan.no_class) continue;
      const int64_t id = plan.start + columns[entry];
      if (id == token.target) target = count;
      // The columns rise, so the lower id wins a tie.
      if (sums.index == 0 || logits[entry] > sums.best) sums.best = logits[entry], sums.index = id + 1;
      values[count++] = logits[entry];
    }
    for (int64_t i = count; i % kStep; ++i) values[i] = -kInfinity;
    if (plan.tanh_scale != 0) softcap_block(values, count, float(plan.tanh_scale));
    if (target >= 0) record[plan.record.picked] = values[target], values[target] = -kInfinity;
    add_block(values, count, largest(values, count), token.scale, values, plan, sums);
  }
  write_slot(record, sums, plan);
}

template <class Format, class Out, bool kSoftcap, bool kEntropy, bool kSmoothing>
void row_gradient(const Call& call, int64_t row) {
  using Element = typename Format::Element;
  const Plan& plan = call.plan;
  const Token token = token_at(call.targets, plan, row);
  const Element* logits = row_at<const Element>(call.logits, row);
  auto* out = row_at<typename Out::Element>(call.out, row);
  const int64_t valid_width = token.counted && !token.invalid ? plan.valid_width : 0, stride = call.out.stride;
  zero_rest(out, stride, valid_width, plan.width);
  if (valid_width == 0) return;

  const Coefficients coefficients = coefficients_at(call, row, token.scale);
  alignas(64) Element spare[kBlock];
  alignas(64) typename Out::Element spare_out[kBlock];
  alignas(64) float spare_weight[kStep];
  for (int64_t column = 0, count; column < valid_width; column += count) {
    count = block_length(valid_width - column);
    const int64_t first = plan.start + column;
    const float* weight = kSmoothing && call.targets.weight
                              ? whole_steps(call.targets.weight + first, 1, count, spare_weight)
                              : nullptr;
    const Element* source =
        whole_steps(logits + column * call.logits.stride, call.logits.stride, count, spare);
    const bool direct = stride == 1 && count % kStep == 0;
    gradient_block<Format, Out, kSoftcap, kEntropy, kSmoothing>(
        source, direct ? out + column : spare_out, count, weight, token.target - first, coefficients);
    if (!direct)
      for (int64_t i = 0; i < count; ++i) out[(column + i) * stride] = spare_out[i];
  }
}

void statistics(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const Call*>(context);
  with_format(call.plan.dtype, [&](auto format) {
    for (int64_t row = begin; row < end; ++row) row_statistics<decltype(format)>(call, row);
  });
}

void gradient(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const Call*>(context);
  const auto run = [&](auto format, auto out) {
    const auto rows = [&](auto softcap, auto entropy, auto smoothing) {
      for (int64_t row = begin; row < end; ++row)
        row_gradient<decltype(format), decltype(out), softcap.on, entropy.on, smoothing.on>(call, row);
    };
    with_flags(rows, call.plan.tanh_scale != 0, call.upstream.entropy.data != nullptr, call.plan.smoothing != 0);
  };
  with_format(call.out.dtype, [&](auto out) {
    if (call.plan.dtype == kFloat32)
      run(Float32{}, out);
    else
      run(out, out);
  });
}

void softcap(float* values, int64_t count, float tanh_scale) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) write(values + i, tanh_of(read<Floats>(values + i) * tanh_scale));
  for (; i < count; ++i) values[i] = softcap_one(values[i], tanh_scale);
}

}  // namespace

const Kernels SHARDLOSS_TABLE(kernels_, SHARDLOSS_SET) = {statistics, over_rows<support_statistics>, gradient,
                                                          softcap};

}  // namespace shardloss
