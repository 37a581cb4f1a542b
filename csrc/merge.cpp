// From the summed buffer to the results: a few numbers per row, so scalar and in double.
// It is compiled once, which gives ranks on different processors the same arithmetic.
#include <algorithm>
#include <cmath>
#include <limits>

#include "bins.h"
#include "kernels.h"

namespace shardloss {
namespace {

struct Row {
  float max_logit = std::numeric_limits<float>::lowest();
  double sum_exp = 0, sum_logits = 0, sum_weights = 0, moment = 0;
  int64_t argmax = -1;
};

// The invariant sum of the slots' exponentials, measured from `max_logit`.
double merge_bins(const float* slots, const float* end, float max_logit, const Plan& plan, float scale) {
  const auto& at = plan.slot;
  Bins bins(scale);
  for (const float* slot = slots; slot != end; slot += at.size)
    if (slot[at.sum_exp] != 0) bins.add_slot(slot + at.bins, slot[at.max_logit]);
  return bins.sum_exp() * std::exp((double(bins.max_logit) - max_logit) * scale);
}

// The sums leave the target out, but the maximum does not.
Row merge_slots(const float* slots, float picked, const Plan& plan, double scale) {
  const auto& at = plan.slot;
  const float* const end = slots + plan.world * plan.parts * at.size;
  Row row;
  row.max_logit = std::max(row.max_logit, picked);
  for (const float* slot = slots; slot != end; slot += at.size)
    if (slot[at.sum_exp] != 0) row.max_logit = std::max(row.max_logit, slot[at.max_logit]);
  float best = 0;
  for (const float* slot = slots; slot != end; slot += at.size) {
    const double drop = double(slot[at.max_logit]) - row.max_logit;
    if (slot[at.sum_exp] != 0) {
      const double keep = std::exp(drop * scale);
      row.sum_exp += keep * slot[at.sum_exp];
      if (plan.entropy) row.moment += keep * (slot[at.moment] + slot[at.sum_exp] * drop);
    }
    if (plan.smoothing != 0) {
      row.sum_logits += slot[at.sum_logits] + slot[at.sum_weights] * drop;
      row.sum_weights += slot[at.sum_weights];
    }
    if (plan.argmax && slot[at.winner] != 0) {
      const float candidate = slot[at.best];
      const int64_t index = int64_t(slot[at.winner]) - 1;
      if (row.argmax < 0 || candidate > best || (candidate == best && index < row.argmax))
        best = candidate, row.argmax = index;
    }
  }
  if (plan.invariant && !std::isnan(row.sum_exp))
    row.sum_exp = merge_bins(slots, end, row.max_logit, plan, float(scale));
  return row;
}

bool bad_shards(const float* header, const Plan& plan) {
  const auto& at = plan.entry;
  const float* const end = header + plan.world * at.size;
  double covered = 0;
  for (const float* shard = header; shard != end; shard += at.size) covered += shard[at.width];
  for (const float* a = header; a != end; a += at.size) {
    if (a[at.vocab_size] != covered) return true;
    for (const float* b = header; b != a; b += at.size) {
      const float high = std::min(a[at.start] + a[at.width], b[at.start] + b[at.width]);
      if (high > std::max(a[at.start], b[at.start])) return true;
    }
  }
  return false;
}

bool ranks_disagree(const float* header, const Plan& plan) {
  for (int field = plan.entry.facts; field < plan.entry.notes; ++field) {
    float most = 0, least = std::numeric_limits<float>::infinity();
    for (int64_t rank = 0; rank < plan.world; ++rank) {
      const float value = header[rank * plan.entry.size + field];
      if (value >= 0) most = std::max(most, value), least = std::min(least, value);  // not ANY
    }
    if (most - least > (field < plan.entry.rounded ? 0 : most * plan.rounding)) return true;
  }
  return false;
}

// The ranks' summed bytes have no variance only if all wrote the same.
bool fingerprints_differ(const float* summed, int64_t world) {
  double variance = double(summed[3]) * double(world);
  for (int byte = 0; byte < 3; ++byte) variance -= double(summed[byte]) * summed[byte];
  return variance != 0;
}

bool tokens_differ(const float* record, const Plan& plan) {
  const auto& at = plan.record;
  const double world = double(plan.world);
  const double mean = record[at.factor] / world, square = record[at.factor_squared] / world;
  const double slack = plan.factor_spread * plan.factor_spread + square * world * plan.rounding;
  return fingerprints_differ(record + at.digits, plan.world) || square - mean * mean > slack;
}

struct Result {
  double value = 0, logsumexp = 0, entropy = 0, weight = 0;
  int64_t argmax = -1;
  double max_logit = 0, sum_exp = 0, on_softmax = 0, at_target = 0, excess = 0;
};

Result merge_row(const MergeCall& call, const float* record, const Token& token) {
  const Plan& plan = call.plan;
  const float picked = record[plan.record.picked];
  const double scale = token.scale;
  const Row row = merge_slots(record + plan.record.slots, picked, plan, scale);
  const double gap = double(picked) - row.max_logit, own = std::exp(gap * scale), sum_exp = own + row.sum_exp;
  const double log_sum = gap == 0 ? std::log1p(row.sum_exp) : std::log(sum_exp);
  Result result;
  result.logsumexp = scale * row.max_logit + log_sum;
  result.weight = call.targets.weight ? call.targets.weight[token.target] : 1.0;
  // A log-probability is the loss of a class that weighs -1.
  const double on_target = result.weight * (plan.token_stats ? -1 : 1 - plan.smoothing);
  double on_all = 0;
  result.value = on_target * (log_sum - scale * gap);
  if (plan.smoothing != 0) {
    const double share = plan.smoothing / double(plan.classes), sum_weights = row.sum_weights + result.weight;
    result.value += share * (sum_weights * log_sum - scale * (row.sum_logits + result.weight * gap));
    on_all = share * sum_weights;
  }
  if (plan.z_loss != 0) {
    result.value += plan.z_loss * result.logsumexp * result.logsumexp;
    on_all += 2 * plan.z_loss * result.logsumexp;
  }
  if (plan.entropy) result.excess = -scale * (row.moment + (own > 0 ? own * gap : 0)) / sum_exp;
  result.entropy = log_sum + result.excess;
  result.argmax = row.argmax;
  result.max_logit = row.max_logit;
  result.sum_exp = sum_exp;
  result.on_softmax = on_target + on_all;
  result.at_target = (on_all * own - on_target * row.sum_exp) / sum_exp;
  return result;
}

}  // namespace

void write_header(const Plan& plan, float* buffer) {
  std::fill_n(buffer, plan.records, 0.0f);
  float* own = buffer + plan.header + plan.rank * plan.entry.size;
  std::copy_n(plan.own_entry, plan.entry.notes, own);
}

void merge(const MergeCall& call) {
  const Plan& plan = call.plan;
  const float* header = call.buffer + plan.header;
  double faults = bad_shards(header, plan) || ranks_disagree(header, plan) || notes_differ(header, plan);
  double loss = 0, weight = 0;
  for (int64_t row = 0; row < call.targets.rows; ++row) {
    const float* record = call.buffer + plan.records + row * plan.record_size;
    const Token token = token_at(call.targets, plan, row);
    faults += token.invalid || tokens_differ(record, plan);
    const Result result = token.counted && !token.invalid ? merge_row(call, record, token) : Result{};
    loss += result.value;
    weight += result.weight;
    if (!plan.reduces) call.value[row] = float(result.value);
    if (plan.token_stats) call.logsumexp[row] = float(result.logsumexp);
    if (plan.entropy) call.entropy[row] = float(result.entropy);
    if (plan.argmax) call.argmax[row] = result.argmax;
    float* saved = call.saved + row * plan.saved.size;
    saved[plan.saved.max_logit] = float(result.max_logit);
    saved[plan.saved.sum_exp] = float(result.sum_exp);
    saved[plan.saved.on_softmax] = float(result.on_softmax);
    saved[plan.saved.at_target] = float(result.at_target);
    saved[plan.saved.excess] = float(result.excess);
  }
  call.buffer[plan.faults] = float(faults);
  if (!plan.reduces) return;
  call.totals[plan.totals.loss] = float(loss);
  call.totals[plan.totals.weight] = float(weight);
  call.totals[plan.totals.faults] = float(faults);
  *call.value = float(plan.mean ? loss / weight : loss);
}

}  // namespace shardloss
