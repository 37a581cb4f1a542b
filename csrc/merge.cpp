// From the summed buffer to the results: a few numbers per row, so scalar and in double.
// It is compiled once, which gives ranks on different processors the same arithmetic.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels.h"

namespace shardloss {
namespace {

struct Row {
  float peak = std::numeric_limits<float>::lowest();
  double total = 0, spread = 0, mass = 0, moment = 0;
  int64_t argmax = -1;
};

Row merge_slots(const float* slots, const Plan& plan, double gain) {
  const float* const end = slots + plan.world * plan.parts * plan.slot;
  Row row;
  for (const float* slot = slots; slot != end; slot += plan.slot)
    if (slot[1] != 0) row.peak = std::max(row.peak, slot[0]);
  float best = 0;
  for (const float* slot = slots; slot != end; slot += plan.slot) {
    const double drop = double(slot[0]) - row.peak;
    if (slot[1] != 0) {
      const double keep = std::exp(drop * gain);
      row.total += keep * slot[1];
      if (plan.entropy) row.moment += keep * (slot[2] + slot[1] * drop);
    }
    if (plan.smoothing != 0) {
      row.spread += slot[2] + slot[3] * drop;
      row.mass += slot[3];
    }
    if (plan.argmax && slot[plan.slot - 1] != 0) {
      const float candidate = slot[plan.slot - 2];
      const int64_t index = int64_t(slot[plan.slot - 1]) - 1;
      if (row.argmax < 0 || candidate > best || (candidate == best && index < row.argmax))
        best = candidate, row.argmax = index;
    }
  }
  return row;
}

bool bad_shards(const float* header, int64_t world) {
  const float* const end = header + world * kHeaderFields;
  double covered = 0;
  for (const float* shard = header; shard != end; shard += kHeaderFields) covered += shard[1];
  for (const float* a = header; a != end; a += kHeaderFields) {
    if (a[2] != covered) return true;
    for (const float* b = header; b != a; b += kHeaderFields)
      if (std::min(a[0] + a[1], b[0] + b[1]) > std::max(a[0], b[0])) return true;
  }
  return false;
}

bool targets_differ(const float* fingerprint, int64_t world) {
  double variance = double(fingerprint[3]) * double(world);
  for (int byte = 0; byte < 3; ++byte) variance -= double(fingerprint[byte]) * fingerprint[byte];
  return variance != 0;
}

struct Result {
  double value = 0, logsumexp = 0, entropy = 0, weight = 0;
  int64_t argmax = -1;
  float saved[kSavedFields] = {};
};

Result merge_row(const MergeCall& call, const float* record, const Token& token) {
  const Plan& plan = call.plan;
  const double gain = token.gain;
  const Row row = merge_slots(record + kSlotsStart, plan, gain);
  const double log_total = std::log(row.total), logsumexp = gain * row.peak + log_total;
  const double weight = call.tokens.weight ? call.tokens.weight[token.target] : 1.0;
  // A log-probability is the loss of a class that weighs -1.
  const double on_target = plan.token_stats ? -weight : weight * (1 - plan.smoothing);
  double on_softmax = on_target;
  double value = on_target * (log_total + gain * (double(row.peak) - record[0]));
  if (plan.smoothing != 0) {
    const double share = plan.smoothing / double(plan.classes);
    value += share * (row.mass * log_total - gain * row.spread);
    on_softmax += share * row.mass;
  }
  if (plan.z_loss != 0) {
    value += plan.z_loss * logsumexp * logsumexp;
    on_softmax += 2 * plan.z_loss * logsumexp;
  }
  const double entropy = plan.entropy ? log_total - gain * row.moment / row.total : 0;
  return {value, logsumexp, entropy, weight, row.argmax,
          {row.peak, float(row.total), float(on_softmax), float(on_target), float(entropy)}};
}

}  // namespace

void write_header(const StatisticsCall& call) {
  const Plan& plan = call.plan;
  std::fill_n(call.buffer, kHeaderFields * plan.world, 0.0f);
  float* own = call.buffer + kHeaderFields * plan.rank;
  own[0] = float(plan.start);
  own[1] = float(plan.width);
  own[2] = float(plan.vocab_size);
}

void merge(const MergeCall& call) {
  const Plan& plan = call.plan;
  double loss = 0, weight = 0, faults = bad_shards(call.buffer, plan.world);
  for (int64_t row = 0; row < call.tokens.rows; ++row) {
    const float* record = call.buffer + kHeaderFields * plan.world + row * plan.record;
    const Token token = token_at(call.tokens, plan, row);
    faults += token.invalid || targets_differ(record + 1, plan.world);
    const Result result = token.counted && !token.invalid ? merge_row(call, record, token) : Result{};
    loss += result.value;
    weight += result.weight;
    if (plan.reduction == kNone) call.value[row] = float(result.value);
    if (plan.token_stats) call.logsumexp[row] = float(result.logsumexp);
    if (plan.entropy) call.entropy[row] = float(result.entropy);
    if (plan.argmax) call.argmax[row] = result.argmax;
    std::copy_n(result.saved, kSavedFields, call.saved + row * kSavedFields);
  }
  call.totals[0] = float(loss);
  call.totals[1] = float(weight);
  call.totals[2] = float(faults);
  if (plan.reduction != kNone) *call.value = float(plan.reduction == kMean ? loss / weight : loss);
}

}  // namespace shardloss
