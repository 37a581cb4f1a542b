// The notes that backward passes leave; shardloss/_backends/reference/rows.py has the formulas.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels.h"

namespace shardloss {

void note_upstream(const GradientCall& call, int64_t saved_size, float* notes, uint32_t turn) {
  const Plan& plan = call.plan;
  const auto& at = plan.notes;
  const auto [of_id, of_place, mixing] = plan.digest_factors;
  const int projections = at.size - at.projections;
  const float divisor = call.totals ? call.totals[plan.totals.weight] : 1.0f;
  double sums[kMostEntryFields] = {};
  uint32_t calls = uint32_t(notes[at.calls]);
  for (int64_t row = 0; row < call.targets.rows; ++row) {
    const Token token = token_at(call.targets, plan, row);
    if (!token.counted) continue;
    const float top = call.saved[row * saved_size + plan.saved.max_logit] + 0.0f;
    uint32_t mixed;
    std::memcpy(&mixed, &top, sizeof mixed);
    mixed = uint32_t(token.target) * of_id + uint32_t(row) * of_place + mixed * mixing + turn * plan.turn_factor;
    mixed = (mixed ^ mixed >> 15) * mixing;
    mixed ^= mixed >> 13;
    calls += mixed;
    int bit = 16;
    for (const Strided& of : {call.of_value, call.of_logsumexp, call.of_entropy}) {
      const float grad = of.data ? of.data[row * of.stride] * (token.scale / divisor) : 0.0f;
      sums[at.squares] += grad * grad;
      for (int i = 0; i < projections; ++i, ++bit) sums[at.projections + i] += mixed >> bit & 1 ? -grad : grad;
    }
  }
  notes[at.passes] += 1;
  notes[at.calls] = float(calls & plan.calls_mask);
  for (int field = at.squares; field < at.size; ++field) notes[field] += float(sums[field]);
}

void send_notes(const Plan& plan, float* notes, float* buffer) {
  const auto& at = plan.notes;
  if (!std::isfinite(notes[at.squares])) std::fill(notes + at.squares, notes + at.size, -1.0f);
  std::copy_n(notes, at.size, buffer + plan.header + plan.rank * plan.entry.size + plan.entry.notes);
  std::fill_n(notes, at.size, 0.0f);
}

bool notes_differ(const float* header, const Plan& plan) {
  const auto& at = plan.notes;
  const auto of_rank = [&](int64_t rank) { return header + rank * plan.entry.size + plan.entry.notes; };
  float passes = 0;
  for (int64_t rank = 0; rank < plan.world; ++rank) passes = std::max(passes, of_rank(rank)[at.passes]);
  const auto range = [&](int field) {
    float least = INFINITY, most = -INFINITY;
    for (int64_t rank = 0; rank < plan.world; ++rank)
      if (const float* notes = of_rank(rank); notes[at.passes] == passes)
        least = std::min(least, notes[field]), most = std::max(most, notes[field]);
    return std::pair(least, most);
  };
  if (const auto [least, most] = range(at.calls); least != most) return true;
  const auto [least_squares, most_squares] = range(at.squares);
  const float norm = std::sqrt(std::max(most_squares, 0.0f));
  if (least_squares < 0 || !(norm > plan.smallest_norm)) return false;
  bool differ = norm - std::sqrt(least_squares) > plan.upstream_spread * norm;
  for (int field = at.projections; field < at.size; ++field) {
    const auto [least, most] = range(field);
    differ |= most - least > plan.upstream_spread * std::max({norm, most, -least});
  }
  return differ;
}

}  // namespace shardloss
