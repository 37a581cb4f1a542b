// A Python `Plan`, read by name. Every offset comes from shardloss/_buffer/fields.py.
#pragma once

#include <cstdint>

namespace shardloss {

enum Dtype : int { kFloat32, kBFloat16, kFloat16, kFloat64, kInt32, kInt64, kOtherDtype };
constexpr int kElementBytes[] = {4, 2, 2, 8, 4, 8};
enum Divergence : int { kForwardKl, kJsd, kReverseKl, kTotalVariation, kAcceptance };
constexpr int kMostEntryFields = 48;

struct Plan {
  int dtype, divergence;
  bool reduces, mean, token_stats, entropy, argmax, invariant;
  int64_t rank, world, classes, start, width, valid_width, parts, records, tail, record_size, ignore_index;
  int64_t block, blocks;
  double scale, tanh_scale, smoothing, z_loss;
  struct {
    double scale, teacher_scale, teacher_tanh_scale, beta, one_minus_beta, soft_weight, hard_weight;
  } soft;
  int64_t no_class;
  uint32_t digest_factors[3];
  double rounding, factor_spread, smallest_factor, farthest, cross_scale;
  uint32_t calls_mask, calls_shift, turn_factor;
  double upstream_spread, smallest_norm;
  float own_entry[kMostEntryFields];

  int faults, header;
  struct { int start, width, vocab_size, facts, rounded, notes, size; } entry;
  struct { int passes, calls, squares, projections, size; } notes;
  struct { int picked, digits, factor, factor_squared, slots; } record;
  struct {
    int max_logit, sum_exp, sum_logits, sum_weights, moment, best, winner;
    int soft_sum_exp, teacher_max, teacher_sum_exp, cross, bins, size;
  } slot;
  struct { int max_logit, sum_exp, on_softmax, at_target, excess, size; } saved;
  struct { int loss, weight, faults; } totals;
  struct {
    int max_logit, teacher_max, share, teacher_share, hard_share, shift, mean, above, exponent, at_target, size;
  } pair_saved;
};

}  // namespace shardloss
