// The notes that backward passes leave; shardloss/_backends/reference/rows.py has the formulas.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels.h"

namespace shardloss {

void note_upstream(const Call& call, int64_t saved_size, float* notes, uint32_t turn) {
  const Plan& plan = call.plan;
  const auto& at = plan.notes;
  const auto [of_id, of_place, mixing] = plan.digest_factors;
  const int projections = at.size - at.projections;
  const float divisor = call.upstream.totals ? call.upstream.totals[plan.totals.weight] : 1.0f;
  double sums[kMostEntryFields] = {};
  uint32_t calls[2];
  std::memcpy(calls, notes + at.calls, sizeof calls);
  for (int64_t row = 0; row < call.targets.rows; ++row) {
    const Token token = token_at(call.targets, plan, row);
    if (!token.counted) continue;
    const float top = call.saved[row * saved_size + plan.saved.max_logit] + 0.0f;
    uint32_t mixed;
    std::memcpy(&mixed, &top, sizeof mixed);
    mixed = uint32_t(token.target) * of_id + uint32_t(row) * of_place + mixed * mixing + turn * plan.turn_factor;
    mixed = (mixed ^ mixed >> 15) * mixing;
    mixed ^= mixed >> 13;
    calls[0] += mixed;
    calls[1] += mixed >> plan.calls_shift;
    int bit = 16;
    for (const Strided& of : {call.upstream.value, call.upstream.logsumexp, call.upstream.entropy}) {
      const float grad = of.data ? of.data[row * of.stride] * (token.scale / divisor) : 0.0f;
      sums[at.squares] += grad * grad;
      for (int i = 0; i < projections; ++i, ++bit) sums[at.projections + i] += mixed >> bit & 1 ? -grad : grad;
    }
  }
  notes[at.passes] += 1;
  std::memcpy(notes + at.calls, calls, sizeof calls);
  for (int field = at.squares; field < at.size; ++field) notes[field] += float(sums[field]);
}

void send_notes(const Plan& plan, float* notes, uint32_t scope, float* buffer) {
  const auto& at = plan.notes;
  const int size = plan.entry.size - plan.entry.notes;
  for (float* section = notes; section != notes + size; section += at.size) {
    uint32_t calls[2];
    std::memcpy(calls, section + at.calls, sizeof calls);
    for (int i = 0; i < 2; ++i) section[at.calls + i] = float(calls[i] & plan.calls_mask);
    if (section[at.passes] > 0) section[at.passes] += float(scope);
    if (!std::isfinite(section[at.squares])) std::fill(section + at.squares, section + at.size, -1.0f);
  }
  std::copy_n(notes, size, buffer + plan.header + plan.rank * plan.entry.size + plan.entry.notes);
  std::fill_n(notes, size, 0.0f);
}

static bool pair_differs(const float* a, const float* b, const Plan& plan) {
  const auto& at = plan.notes;
  if (a[at.passes] == 0 || b[at.passes] == 0) return false;
  if (!std::equal(a + at.calls, a + at.squares, b + at.calls)) return a[at.passes] == b[at.passes];
  const auto [least_squares, most_squares] = std::minmax(a[at.squares], b[at.squares]);
  if (least_squares < 0) return false;
  const float norm = std::sqrt(most_squares);
  bool differ = norm - std::sqrt(least_squares) > plan.upstream_spread * norm;
  for (int field = at.projections; field < at.size; ++field) {
    const float size = std::max({norm, std::abs(a[field]), std::abs(b[field])});
    differ |= std::abs(a[field] - b[field]) > plan.upstream_spread * size;
  }
  return differ && norm > plan.smallest_norm;
}

bool notes_differ(const float* header, const Plan& plan) {
  const auto& at = plan.entry;
  const float* const end = header + plan.world * at.size;
  for (const float* a = header; a != end; a += at.size)
    for (const float* b = header; b != a; b += at.size)
      for (int section = at.notes; section < at.size; section += plan.notes.size)
        if (pair_differs(a + section, b + section, plan)) return true;
  return false;
}

}  // namespace shardloss
