// What the module and the per-instruction-set kernels share.
#pragma once

#include <cstdint>

#include "plan.h"

namespace shardloss {

struct Tokens {
  int64_t rows;
  const int64_t* target;
  const float* weight;       // or null
  const float* temperature;  // or null
};

// [rows / inner, inner, width]; strides count elements.
struct Rows {
  void* data;
  int64_t inner, outer_stride, row_stride, stride;
};

struct Strided {
  const float* data;  // or null
  int64_t stride;
};

struct StatisticsCall {
  Plan plan;
  Tokens tokens;
  Rows logits;
  float* buffer;
};

struct MergeCall {
  Plan plan;
  Tokens tokens;
  const float* buffer;
  float *value, *logsumexp, *entropy;
  int64_t* argmax;
  float *saved, *totals;
};

struct GradientCall {
  Plan plan;
  Tokens tokens;
  Rows logits, out;
  const float* saved;
  Strided of_value, of_logsumexp, of_entropy;
  const float* totals;  // or null
};

// For a student and a teacher. Each kernel uses some of the last fields.
struct PairCall {
  Plan plan;
  Tokens tokens;
  Rows logits, teacher;
  int teacher_dtype;
  float* result;  // the buffer, or the mixture's sums
  const float* saved;
  Rows out;
  Strided of_loss;
  const float* totals;  // or null
};

// Works on rows [begin, end) of a call. This is the signature that torch_parallel_for takes.
using RowKernel = void (*)(int64_t begin, int64_t end, void* call);

struct Kernels {
  RowKernel statistics, gradient;
};

struct PairKernels {
  RowKernel statistics, mixture, gradient;
};

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;
extern const PairKernels pair_kernels_portable, pair_kernels_avx2, pair_kernels_avx512;

void write_header(const Plan& plan, float* buffer);
void merge(const MergeCall& call);

// Each translation unit has its own compiler flags, so none may lend its copy to another.
namespace {

struct Token {
  int64_t target;
  bool counted, invalid;
  float gain;
};

inline Token token_at(const Tokens& tokens, const Plan& plan, int64_t row) {
  Token token{tokens.target[row], tokens.target[row] != plan.ignore_index, false, float(plan.gain)};
  if (!token.counted) return token;
  token.invalid = token.target < 0 || token.target >= plan.classes;
  if (tokens.temperature) {
    const float temperature = tokens.temperature[row];
    token.invalid |= !(temperature > 0 && temperature < __builtin_inff());
    token.gain = float(plan.gain / temperature);
  }
  return token;
}

}  // namespace
}  // namespace shardloss
