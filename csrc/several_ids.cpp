// The kernels for several ids per token; shardloss/_backends/reference/ids.py has the formulas.
#include <algorithm>
#include <cmath>
#include <vector>

#include "rows.h"

namespace shardloss {
namespace {

int64_t digest(const int64_t* ids, const Plan& plan) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < plan.ids; ++i) sum += hashed(ids[i], i, plan);
  return sum & plan.no_class;
}

float* tail_of(const IdsCall& call, int64_t row) {
  return call.buffer + call.plan.records + row * call.plan.record_size + call.plan.tail;
}

float* saved_of(const IdsCall& call, int64_t row) {
  return call.saved + row * (call.plan.saved.size + call.plan.ids);
}

double grad_of(const IdsCall& call, int64_t row, int64_t place) {
  return call.grad.data[row * call.grad.stride + place * call.grad_id_stride];
}

double upstream(Strided of, int64_t row) { return of.data ? of.data[row * of.stride] : 0.0; }

// The gradient of a class that is not the target, given that of its own log-probability.
double further_gradient(const IdsCall& call, int64_t row, double scale, double v, double own) {
  const Plan& plan = call.plan;
  const float* saved = saved_of(call, row);
  const double shifted = scale * (v - saved[plan.saved.max_logit]);
  const double surprise = std::max(shifted, -1e3) + saved[plan.saved.excess];
  const double factor = upstream(call.of_logsumexp, row) - upstream(call.of_value, row) -
                        upstream(call.of_entropy, row) * surprise;
  const double chain = plan.tanh_scale != 0 ? scale * plan.tanh_scale * (1 - v * v) : scale;
  return (own + std::exp(shifted) * factor / saved[plan.saved.sum_exp]) * chain;
}

template <class Format>
void scatter_row(const IdsCall& call, int64_t row, std::vector<int64_t>& places) {
  const Plan& plan = call.plan;
  const Token token = token_at(call.targets, plan, row);
  const int64_t* ids = call.ids + row * plan.ids;
  places.clear();
  for (int64_t i = 0; i < plan.ids; ++i)
    if (is_here(ids[i], plan) && ids[i] != token.target) places.push_back(i);
  std::sort(places.begin(), places.end(),
            [&](int64_t a, int64_t b) { return ids[a] != ids[b] ? ids[a] < ids[b] : a < b; });
  auto* out = row_at<typename Format::Element>(call.logits, row);
  for (auto place = places.begin(); place != places.end();) {
    const int64_t id = ids[*place];
    const float v = saved_of(call, row)[plan.saved.size + *place];
    double own = 0;
    for (; place != places.end() && ids[*place] == id; ++place) own += grad_of(call, row, *place);
    const double grad = further_gradient(call, row, token.scale, v, own);
    store_one<Format>(out + (id - plan.start) * call.logits.stride, float(grad));
  }
}

}  // namespace

void gather_ids(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const IdsCall*>(context);
  const Plan& plan = call.plan;
  with_format(plan.dtype, [&](auto format) {
    using Format = decltype(format);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t* ids = call.ids + row * plan.ids;
      float* tail = tail_of(call, row);
      write_fingerprint(tail, digest(ids, plan));
      for (int64_t i = 0; i < plan.ids; ++i) {
        if (!is_here(ids[i], plan)) continue;  // the statistics kernel has left a 0
        const auto* logits = row_at<const typename Format::Element>(call.logits, row);
        const float x = load_one<Format>(logits + (ids[i] - plan.start) * call.logits.stride);
        tail[plan.fingerprint_size + i] = softcapped(x, plan);
      }
    }
  });
}

void merge_ids(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const IdsCall*>(context);
  const Plan& plan = call.plan;
  for (int64_t row = begin; row < end; ++row) {
    const Token token = token_at(call.targets, plan, row);
    const float *tail = tail_of(call, row), *v = tail + plan.fingerprint_size;
    const float* row_saved = call.row_saved + row * plan.saved.size;
    const LogSoftmax log_softmax(row_saved, token, plan);
    bool faulty = fingerprints_differ(tail, plan.world);
    for (int64_t i = 0; i < plan.ids; ++i) {
      const int64_t id = call.ids[row * plan.ids + i];
      faulty |= is_bad(id, plan);
      call.logprob[row * plan.ids + i] =
          id == plan.ignore_index ? 0 : id == token.target ? call.value[row] : log_softmax(v[i]);
    }
    call.buffer[plan.faults] += faulty;
    std::copy_n(v, plan.ids, std::copy_n(row_saved, plan.saved.size, saved_of(call, row)));
  }
}

void split_upstream(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const IdsCall*>(context);
  const Plan& plan = call.plan;
  for (int64_t row = begin; row < end; ++row) {
    double on_target = 0, on_all = upstream(call.of_logsumexp, row);
    for (int64_t i = 0; i < plan.ids; ++i) {
      const int64_t id = call.ids[row * plan.ids + i];
      if (id == plan.ignore_index) continue;
      if (id == call.targets.target[row])
        on_target += grad_of(call, row, i);
      else
        on_all -= grad_of(call, row, i);
    }
    call.on_target[row] = float(on_target);
    call.on_all[row] = float(on_all);
    std::copy_n(saved_of(call, row), plan.saved.size, call.row_saved + row * plan.saved.size);
  }
}

void scatter_ids(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const IdsCall*>(context);
  std::vector<int64_t> places;
  with_format(call.out_dtype, [&](auto format) {
    for (int64_t row = begin; row < end; ++row) scatter_row<decltype(format)>(call, row, places);
  });
}

}  // namespace shardloss
