// Loading and storing float32, bfloat16 and float16 as float vectors. Stores round to nearest even.
#pragma once

#include "vectors.h"

namespace shardloss {
namespace {

inline Words widen(const uint16_t* source) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(read<__m256i>(source));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(source));
#else
  return __builtin_convertvector(read<Halves>(source), Words);
#endif
}

// Every word must be below 2^16.
inline void narrow(uint16_t* destination, Words words) {
#if defined(__AVX512F__)
  write(destination, _mm512_cvtepi32_epi16((__m512i)words));
#elif defined(__AVX2__)
  const __m256i both = (__m256i)words;
  write(destination,
        _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  write(destination, __builtin_convertvector(words, Halves));
#endif
}

struct Float32 {
  using Element = float;
  static Floats load(const float* source) { return read<Floats>(source); }
  static void store(float* destination, Floats x) { write(destination, x); }
};

struct BFloat16 {
  using Element = uint16_t;
  static Floats load(const uint16_t* source) { return (Floats)(widen(source) << 16); }
  static void store(uint16_t* destination, Floats x) {
    const Words bits = (Words)x;
    const Words rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
    narrow(destination, x == x ? rounded : Words{} + 0x7FC0u);
  }
};

struct Float16 {
  using Element = uint16_t;

  static Floats load(const uint16_t* source) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(read<__m256i>(source));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(read<__m128i>(source));
#else
    const Words half = widen(source), size = half & 0x7FFFu;
    // A subnormal counts units of 2^-24, which is the last place of 0.5f.
    const Words subnormal = (Words)((Floats)(size | 0x3F000000u) - 0.5f);
    const Words normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7F800000u;
    const Words bits = size < 0x400u ? subnormal : size < 0x7C00u ? normal : special;
    return (Floats)(bits | (half ^ size) << 16);
#endif
  }

  static void store(uint16_t* destination, Floats x) {
#if defined(__AVX512F__)
    write(destination, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    write(destination, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    const Words size = (Words)x & 0x7FFFFFFFu;
    const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3F000000u;
    const Words normal = (size - (112u << 23) + 0xFFFu + ((size >> 13) & 1u)) >> 13;
    const Words special = size > 0x7F800000u ? Words{} + 0x7E00u : Words{} + 0x7C00u;
    const Words half = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
    narrow(destination, half | ((Words)x ^ size) >> 16);
#endif
  }
};

}  // namespace
}  // namespace shardloss
