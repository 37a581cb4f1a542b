// Float vectors as wide as the instruction set being compiled for, and their exp and tanh.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace shardloss {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLowest = -3.4028234663852886e38f;
constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 12582912.0f;    // adding it rounds to an integer, left in the low bits
constexpr float kSmallestPower = -127.0f;  // exp2_nonpositive gives 0 from here down

template <class Vector>
inline Vector read(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
inline void write(void* destination, Vector vector) {
  std::memcpy(destination, &vector, sizeof vector);
}

inline Floats splat(float x) { return x - Floats{}; }

// The larger of the two; `x` where it is NaN.
inline Floats at_least(Floats bound, Floats x) {
#if defined(__AVX512F__)
  return _mm512_max_ps(bound, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}

#if defined(__AVX2__) || defined(__FP_FAST_FMAF)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// a * b + c with one rounding.
inline Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

inline float sum_of(Floats x) {
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  return x[0];
}

// If a lane is NaN, the result is NaN or another lane.
inline float max_of(Floats x) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(x);
#elif defined(__AVX2__)
  __m128 most = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  most = _mm_max_ps(most, _mm_movehl_ps(most, most));
  return most[1] > most[0] ? most[1] : most[0];
#else
  float most = x[0];
  for (int lane = 1; lane < kLanes; ++lane) most = x[lane] > most ? x[lane] : most;
  return most;
#endif
}

// 2^f - 1 on [-0.5, 0.5], from a Chebyshev fit of (2^f - 1) / f.
inline Floats exp2m1_reduced(Floats f) {
  Floats p = splat(1.545316294e-04f);
  p = p * f + 1.339086336e-03f;
  p = p * f + 9.618082557e-03f;
  p = p * f + 5.550357114e-02f;
  p = p * f + 2.402265076e-01f;
  p = p * f + 6.931471880e-01f;
  return p * f;
}

// Splits x, from -127 to 127, into the returned fraction and `scale` = 2^round(x); 2^-127 is 0.
inline Floats reduce_power(Floats x, Floats& scale) {
  constexpr float kBiased = kRounder + 127.0f;  // leaves the biased exponent in the low bits
  const Floats shifted = x + kBiased;
  scale = (Floats)((Words)shifted << 23);
  return x - (shifted - kBiased);
}

// For x from kSmallestPower to 0, or NaN.
inline Floats exp2_nonpositive(Floats x) {
  Floats scale;
  const Floats fraction = reduce_power(x, scale);
  return exp2m1_reduced(fraction) * scale + scale;
}

// For x from the smallest normal number to 1: the series of 2 atanh(s), for a mantissa near 1.
inline Floats log_of(Floats x) {
  const Words shifted = (Words)x + (0x3F800000u - 0x3F3504F3u);
  const Floats mantissa = (Floats)((shifted & 0x007FFFFFu) + 0x3F3504F3u);
  const Floats exponent = (Floats)(shifted >> 23 | 0x4B000000u) - (8388608.0f + 127.0f);
  const Floats s = (mantissa - 1.0f) / (mantissa + 1.0f), q = s * s;
  const Floats series = 2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
  return s * series + exponent * (1 / kLog2E);
}

// tanh(y) = -m / (m + 2) with m = exp(-2 |y|) - 1, which keeps its digits near 0.
inline Floats tanh_of(Floats y) {
  const Words sign = (Words)y & 0x80000000u;
  const Floats power = at_least(splat(-60.0f), (Floats)((Words)y ^ sign) * (-2 * kLog2E));
  Floats scale;
  const Floats fraction = reduce_power(power, scale);
  const Floats m = exp2m1_reduced(fraction) * scale + (scale - 1.0f);
  return (Floats)((Words)((0.0f - m) / (m + 2.0f)) | sign);
}

}  // namespace
}  // namespace shardloss
