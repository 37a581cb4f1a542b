// A Python `Plan`, read by name. Every offset comes from shardloss/_contract/fields.py.
#pragma once

#include <cstdint>

namespace shardloss {

enum Dtype : int { kFloat32, kBFloat16, kFloat16 };
constexpr int kMostEntryFields = 32;

struct Plan {
  int dtype;
  bool reduces, mean, token_stats, entropy, argmax;
  int64_t rank, world, classes, start, width, live, parts, records, tail, record_size, ignore_index;
  int64_t ids, k, block, blocks;
  double gain, squash, smoothing, z_loss;
  struct { double gain, teacher_gain, teacher_squash, beta, soft_weight, hard_weight; } soft;
  int64_t no_class, fingerprint_size;
  uint32_t digest_factors[3];
  double rounding, factor_spread, smallest_factor;
  float own_entry[kMostEntryFields];

  int faults, header;
  struct { int start, width, vocab_size, agreed, rounded, size; } entry;
  struct { int picked, digits, factor, factor_squared, slots; } record;
  struct {
    int peak, total, spread, mass, moment, best, winner;
    int soft_total, teacher_peak, teacher_total, cross, size;
  } slot;
  struct { int peak, total, on_softmax, at_target, excess, size; } saved;
  struct { int loss, weight, faults; } totals;
  struct {
    int peak, teacher_peak, share, teacher_share, hard_share, shift, mean, at_target, size;
  } pair_saved;
};

}  // namespace shardloss
