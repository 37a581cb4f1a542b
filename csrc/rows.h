// Walking a row in blocks of floats.
#pragma once

#include "formats.h"
#include "kernels.h"

#define SHARDLOSS_JOINED(prefix, set) prefix##set
#define SHARDLOSS_TABLE(prefix, set) SHARDLOSS_JOINED(prefix, set)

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

template <class Format>
float load_one(const typename Format::Element* source) {
  const typename Format::Element one[kLanes] = {*source};
  return Format::load(one)[0];
}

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

inline float softcap_one(float x, float tanh_scale) { return tanh_of(splat(x) * tanh_scale)[0]; }

inline void softcap_block(float* values, int64_t count, float tanh_scale) {
  for (int64_t i = 0; i < count; i += kLanes)
    write(values + i, tanh_of(read<Floats>(values + i) * tanh_scale));
  for (int64_t i = count; i % kStep; ++i) values[i] = -kInfinity;
}

inline float largest(const float* values, int64_t count) {
  Floats most = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) most = at_least(read<Floats>(values + i), most);
  return max_of(most);
}

// Takes a column out of the block, and returns the maximum of the others.
inline float leave_out(float* values, int64_t count, int64_t column) {
  values[column] = -kInfinity;
  return largest(values, count);
}

// Three centred bytes of a 24-bit number, and the sum of their squares.
inline void write_fingerprint(float* fingerprint, int64_t code) {
  fingerprint[3] = 0;
  for (int byte = 0; byte < 3; ++byte) {
    fingerprint[byte] = float(((code >> 8 * byte) & 255) - 128);
    fingerprint[3] += fingerprint[byte] * fingerprint[byte];
  }
}

// Starts a record: zeros, but for the checks.
inline void open_record(float* record, const Token& token, const Targets& targets, const Plan& plan) {
  std::memset(record, 0, plan.record_size * sizeof(float));
  const int64_t code = token.invalid ? plan.no_class : token.counted ? token.target + 1 : 0;
  write_fingerprint(record + plan.record.digits, code);
  if (!token.counted || token.invalid) return;
  const float weight = targets.weight ? targets.weight[token.target] : 1.0f;
  const float size = __builtin_fabsf(token.scale * weight), least = float(plan.smallest_factor);
  const float factor = __builtin_log2f(size < least ? least : size);
  record[plan.record.factor] = factor;
  record[plan.record.factor_squared] = factor * factor;
}

template <void (*kRow)(const Call&, int64_t)>
void over_rows(int64_t begin, int64_t end, void* call) {
  for (int64_t row = begin; row < end; ++row) kRow(*static_cast<const Call*>(call), row);
}

// Zeros the gradient from column `valid_width` on.
template <class Element>
void zero_rest(Element* out, int64_t stride, int64_t valid_width, int64_t width) {
  if (stride == 1)
    std::memset(out + valid_width, 0, (width - valid_width) * sizeof(Element));
  else
    for (int64_t column = valid_width; column < width; ++column) out[column * stride] = 0;
}

}  // namespace
}  // namespace shardloss
