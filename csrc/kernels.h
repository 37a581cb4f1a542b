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
  int64_t inner, outer_stride, row_stride, stride;
};

struct Strided {
  const float* data;  // or null
  int64_t stride;
};

struct StatisticsCall {
  Plan plan;
  Targets targets;
  Rows logits;
  float* buffer;
};

struct MergeCall {
  Plan plan;
  Targets targets;
  float* buffer;
  float *value, *logsumexp, *entropy;
  int64_t* argmax;
  float *saved, *totals;  // the totals only for a reduction
};

struct GradientCall {
  Plan plan;
  Targets targets;
  Rows logits, out;
  int out_dtype;  // the logits', or 16 bits for float32 logits
  const float* saved;
  Strided of_value, of_logsumexp, of_entropy;
  const float* totals;  // or null
};

// For a student and a teacher. Each kernel uses some of the last fields.
struct PairCall {
  Plan plan;
  Targets targets;
  Rows logits, teacher;
  int teacher_dtype;
  float* result;  // the buffer, or the second read's sums
  const float* saved;
  Rows out;
  int out_dtype;
  Strided of_loss;
  const float* totals;  // or null
};

// For several ids per token. Each kernel uses some of the last fields.
struct IdsCall {
  Plan plan;
  Targets targets;
  const int64_t* ids;  // [rows, plan.ids]
  Rows logits;         // or their gradient
  int out_dtype;
  float *buffer, *value, *logprob;
  float *row_saved, *saved;  // what the row kernels save, and that followed by each id's v
  Strided grad;              // of the log-probabilities
  int64_t grad_id_stride;
  Strided of_value, of_logsumexp, of_entropy;
  float *on_target, *on_all;
};

// For the k most probable classes, likewise.
struct TopCall {
  Plan plan;
  Targets targets;
  Rows logits;
  const float *maxima, *saved;
  float *candidates, *logprobs;
  int64_t* ids;
};

struct Support {
  const int64_t* ids;
  int64_t size;
  const int64_t* offsets;
};

struct SparseRows {
  int64_t* starts;
  int32_t* columns;
  float* values;
};

struct Matrix {
  Rows rows;
  int dtype;
};

// For a support, likewise. `dense` is the weight, or a factor of a gradient.
struct SupportCall : GradientCall {
  Support support;
  const int64_t* leading;  // each row's target, or its several ids
  SparseRows sparse;
  int32_t* entry_rows;
  float* buffer;
  int64_t hidden;
  Matrix input, dense, product;
  const void* bias;  // or null
  int operand;
  bool accumulate;
};

// Works on rows [begin, end) of a call. This is the signature that torch_parallel_for takes.
using RowKernel = void (*)(int64_t begin, int64_t end, void* call);

struct Kernels {
  RowKernel statistics, gradient;
};

struct PairKernels {
  RowKernel statistics, sums, gradient;
};

struct SupportKernels {
  RowKernel pattern, gather, project, statistics, gradient, scatter, multiply;
};

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512;
extern const PairKernels pair_kernels_portable, pair_kernels_avx2, pair_kernels_avx512;
extern const SupportKernels support_kernels_portable, support_kernels_avx2, support_kernels_avx512;

void write_header(const Plan& plan, float* buffer);
void merge(const MergeCall& call);

// shardloss/_checks/ledger.py describes the notes. `saved_size` is the stride of `call.saved`.
void note_upstream(const GradientCall& call, int64_t saved_size, float* notes, uint32_t turn);
void send_notes(const Plan& plan, float* notes, uint32_t scope, float* buffer);
bool notes_differ(const float* header, const Plan& plan);

// These touch a few numbers per row, so they are scalar, and compiled once like the merge.
void gather_ids(int64_t begin, int64_t end, void* call);
void merge_ids(int64_t begin, int64_t end, void* call);
void split_upstream(int64_t begin, int64_t end, void* call);
void scatter_ids(int64_t begin, int64_t end, void* call);
void select_top(int64_t begin, int64_t end, void* call);
void merge_top(int64_t begin, int64_t end, void* call);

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

inline bool is_bad(int64_t id, const Plan& plan) {
  return id != plan.ignore_index && (id < 0 || id >= plan.classes);
}

inline bool is_here(int64_t id, const Plan& plan) {
  return id != plan.ignore_index && id >= plan.start && id < plan.start + plan.valid_width;
}

// `hashed` of `id_codes` in shardloss/_checks/buffer.py.
inline uint32_t hashed(int64_t id, int64_t place, const Plan& plan) {
  const auto [of_id, of_place, mixing] = plan.digest_factors;
  const int64_t code = is_bad(id, plan) ? plan.no_class : id == plan.ignore_index ? 0 : id + 1;
  uint32_t mixed = uint32_t(code) * of_id + uint32_t(place) * of_place;
  mixed = (mixed ^ mixed >> 15) * mixing;
  return mixed ^ mixed >> 13;
}

// Three centred bytes of a 24-bit number, and the sum of their squares.
inline void write_fingerprint(float* fingerprint, int64_t code) {
  fingerprint[3] = 0;
  for (int byte = 0; byte < 3; ++byte) {
    fingerprint[byte] = float(((code >> 8 * byte) & 255) - 128);
    fingerprint[3] += fingerprint[byte] * fingerprint[byte];
  }
}

// The ranks' summed bytes have no variance only if all wrote the same.
inline bool fingerprints_differ(const float* summed, int64_t world) {
  double variance = double(summed[3]) * double(world);
  for (int byte = 0; byte < 3; ++byte) variance -= double(summed[byte]) * summed[byte];
  return variance != 0;
}

inline float softcapped(float x, const Plan& plan) {
  return plan.tanh_scale != 0 ? float(__builtin_tanh(x * plan.tanh_scale)) : x;
}

// The log-probabilities of a row's classes, from what the merge saved of it.
class LogSoftmax {
 public:
  LogSoftmax(const float* saved, const Token& token, const Plan& plan)
      : scale_(token.scale),
        max_logit_(saved[plan.saved.max_logit]),
        log_sum_(__builtin_log(saved[plan.saved.sum_exp])) {}

  float operator()(float v) const {
    const double logprob = scale_ * (v - max_logit_) - log_sum_;
    return logprob > 0 ? 0.0f : float(logprob);
  }

 private:
  const double scale_, max_logit_, log_sum_;
};

}  // namespace
}  // namespace shardloss
