// What the module and the per-instruction-set kernels share.
#pragma once

#include <cstdint>

#include "plan.h"

namespace shardloss {

struct Targets {
  int64_t rows;
  const int64_t* target;
  const float* weight;       // or null
  const float* temperature;  // or null
};

// [rows / inner, inner, width]; strides count elements.
struct Rows {
  void* data;
  int dtype;
  int64_t inner, outer_stride, row_stride, stride;
};

struct Strided {
  const float* data;  // or null
  int64_t stride;
};

struct Upstream {
  Strided value, logsumexp, entropy;
  const float* totals;  // or null
};

// The logits at a support. An entry whose column is `no_class` is absent.
struct Entries {
  const int64_t* starts;
  const int32_t* columns;
  const float* values;
  int64_t size;
};

// What a kernel that walks rows is given. Each one uses some of the fields.
struct Call {
  const Plan& plan;
  const Targets& targets;
  Rows logits = {}, teacher = {}, out = {};
  Entries entries = {};
  float* result = nullptr;  // the buffer, or the sums of a pair's second read
  double* wide_sums = nullptr;  // the acceptance's, in place of those
  const float* saved = nullptr;
  Upstream upstream = {};
};

struct MergeCall {
  const Plan& plan;
  const Targets& targets;
  float* buffer;
  float *value, *logsumexp, *entropy;
  int64_t* argmax;
  float *saved, *totals;  // the totals only for a reduction
};

// Works on rows [begin, end) of a `Call`. This is the signature that torch_parallel_for takes.
using RowKernel = void (*)(int64_t begin, int64_t end, void* call);

struct Kernels {
  RowKernel statistics, support_statistics, gradient;
  void (*softcap)(float* values, int64_t count, float tanh_scale);
};

struct PairKernels {
  RowKernel statistics, sums, gradient;
};

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;
extern const PairKernels pair_kernels_portable, pair_kernels_avx2, pair_kernels_avx512;

void write_header(const Plan& plan, float* buffer);
void merge(const MergeCall& call);

// shardloss/_checks/ledger.py describes the notes. `saved_size` is the stride of `call.saved`.
void note_upstream(const Call& call, int64_t saved_size, float* notes, uint32_t turn);
void send_notes(const Plan& plan, float* notes, uint32_t scope, float* buffer);
bool notes_differ(const float* header, const Plan& plan);

// Each translation unit has its own compiler flags, so none may lend its copy to another.
namespace {

constexpr float kLargestScale = 0x1p123f;  // LARGEST_SCALE in shardloss/_checks/faults.py

struct Token {
  int64_t target;
  bool counted, invalid;
  float scale;
};

inline Token token_at(const Targets& targets, const Plan& plan, int64_t row) {
  Token token{targets.target[row], targets.target[row] != plan.ignore_index, false, float(plan.scale)};
  if (!token.counted) return token;
  token.invalid = token.target < 0 || token.target >= plan.classes;
  if (targets.temperature) {
    const float temperature = targets.temperature[row];
    token.scale = float(plan.scale / temperature);
    token.invalid |= !(temperature > 0 && temperature < __builtin_inff() && token.scale < kLargestScale);
  }
  return token;
}

}  // namespace
}  // namespace shardloss
