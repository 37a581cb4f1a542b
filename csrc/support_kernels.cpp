// The kernels for a support; shardloss/_backends/reference/support.py has the formulas.
// setup.py compiles this file once per instruction set.
#include <cstdlib>

#include "gradient.h"
#include "sums.h"

namespace shardloss {
namespace {

const SupportCall& call_of(void* context) { return *static_cast<const SupportCall*>(context); }

int64_t within(int64_t x, int64_t low, int64_t high) { return x < low ? low : smaller(x, high); }

void pattern(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  const Plan& plan = call.plan;
  // For each column, 1 + the last row that had it.
  auto* seen = static_cast<int32_t*>(std::calloc(plan.valid_width + 1, sizeof(int32_t)));
  if (!seen) std::abort();
  const int64_t lead = plan.ids ? plan.ids : 1;
  int64_t entry = 0, next = 0;
  for (int64_t row = begin; row < end; ++row) {
    const auto add = [&](int64_t id) {
      if (!is_here(id, plan) || seen[id - plan.start] == row + 1) return;
      seen[id - plan.start] = int32_t(row + 1);
      call.entry_rows[entry] = int32_t(row);
      call.sparse.columns[entry++] = int32_t(id - plan.start);
    };
    // No id is taken twice, whatever the offsets, so the entries fit.
    const int64_t first = next;
    next = within(call.support.offsets[row + 1], first, call.support.size);
    call.sparse.starts[row] = entry;
    if (call.targets.target[row] == plan.ignore_index) continue;
    for (int64_t i = 0; i < lead; ++i) add(call.leading[row * lead + i]);
    for (int64_t i = first; i < next; ++i) add(call.support.ids[i]);
  }
  call.sparse.starts[end] = entry;
  std::free(seen);
}

// Calls `body(format, logit, value)` for each entry.
template <class Body>
void for_entries(int64_t begin, int64_t end, const SupportCall& call, const Rows& logits, Body body) {
  with_format(call.plan.dtype, [&](auto format) {
    for (int64_t row = begin; row < end; ++row)
      for (int64_t i = call.sparse.starts[row]; i < call.sparse.starts[row + 1]; ++i) {
        auto* own = row_at<typename decltype(format)::Element>(logits, row);
        body(format, own + call.sparse.columns[i] * logits.stride, call.sparse.values[i]);
      }
  });
}

void gather(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  for_entries(begin, end, call, call.logits,
              [](auto format, auto* logit, float& value) { value = load_one<decltype(format)>(logit); });
}

void scatter(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  for_entries(begin, end, call, call.out,
              [](auto format, auto* grad, float value) { store_one<decltype(format)>(grad, value); });
}

void write_tail(float* tail, const SupportCall& call, int64_t row, bool counted) {
  const Plan& plan = call.plan;
  const auto& [ids, size, offsets] = call.support;
  const int64_t first = offsets[row], last = offsets[row + 1];
  const bool bad_offsets = first < 0 || first > last || last > size || (row == 0 && first != 0) ||
                           (row + 1 == call.targets.rows && last != size);
  bool bad_id = false, empty = counted;
  uint32_t digest = 0;
  for (int64_t i = first; counted && !bad_offsets && i < last; ++i) {
    bad_id |= is_bad(ids[i], plan);
    empty &= ids[i] == plan.ignore_index;
    digest += hashed(ids[i], 0, plan);
  }
  write_fingerprint(tail, digest & plan.no_class);
  tail[plan.support_tail.bad_offsets] = bad_offsets;
  tail[plan.support_tail.bad_id] = bad_id;
  tail[plan.support_tail.empty] = empty;
}

// Calls `body(first, count, values, target)` on padded copies of a row's values, block by block.
// The target, which is a row's first entry if this rank holds it, is at 0 or else -1.
template <class Body>
void for_blocks(const SupportCall& call, int64_t row, float padding, Body body) {
  alignas(64) float values[kBlock];
  const int64_t end = call.sparse.starts[row + 1];
  for (int64_t first = call.sparse.starts[row]; first < end; first += kBlock) {
    const int64_t count = smaller(kBlock, end - first);
    std::memcpy(values, call.sparse.values + first, count * sizeof(float));
    for (int64_t i = count; i % kStep; ++i) values[i] = padding;
    const bool is_target = call.sparse.columns[first] + call.plan.start == call.targets.target[row];
    body(first, count, values, is_target ? 0 : -1);
  }
}

void statistics(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  const Plan& plan = call.plan;
  for (int64_t row = begin; row < end; ++row) {
    float* record = call.buffer + plan.records + row * plan.record_size;
    const Token token = token_at(call.targets, plan, row);
    open_record(record, token, call.targets, plan);
    write_tail(record + plan.record_size - plan.support_tail.size, call, row, token.counted);
    if (!token.counted || token.invalid) continue;
    Sums sums(token.scale);
    for_blocks(call, row, -kInfinity, [&](int64_t first, int64_t count, float* values, int target) {
      for (int64_t i = 0; plan.argmax && i < count; ++i) {
        const int64_t index = plan.start + call.sparse.columns[first + i] + 1;
        if (sums.index == 0 || values[i] > sums.best || (values[i] == sums.best && index < sums.index))
          sums.best = values[i], sums.index = index;
      }
      if (plan.tanh_scale != 0) softcap_block(values, count, float(plan.tanh_scale));
      if (target == 0) record[plan.record.picked] = values[0], values[0] = -kInfinity;
      add_block(values, count, largest(values, count), token.scale, values, plan, sums);
    });
    write_slot(record, sums, plan);
  }
}

void gradient(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  const auto rows = [&](auto softcap, auto entropy) {
    for (int64_t row = begin; row < end; ++row)
      for_blocks(call, row, 0, [&](int64_t first, int64_t count, float* values, int target) {
        const Coefficients c = coefficients_at(call, row, token_at(call.targets, call.plan, row).scale);
        gradient_block<Float32, Float32, decltype(softcap)::on, decltype(entropy)::on, false>(values, values, count,
                                                                                     nullptr, target, c);
        std::memcpy(call.sparse.values + first, values, count * sizeof(float));
      });
  };
  with_flags(rows, call.plan.tanh_scale != 0, call.of_entropy.data != nullptr);
}

Floats rounded_to(int dtype, Floats x) {
  with_format(dtype, [&](auto format) {
    typename decltype(format)::Element stored[kLanes];
    format.store(stored, x);
    x = format.load(stored);
  });
  return x;
}

// At most kBlock elements of a row as floats that `operand` can hold, and zeros up to a whole step.
const float* floats_of(const Matrix& matrix, int64_t row, int64_t first, int64_t count, int operand,
                       float* spare) {
  const float* found = spare;
  with_format(matrix.dtype, [&](auto format) {
    using Element = typename decltype(format)::Element;
    alignas(64) Element copy[kBlock];
    const Element* own = row_at<const Element>(matrix.rows, row) + first * matrix.rows.stride;
    const Element* source = whole_steps(own, matrix.rows.stride, count, copy);
    if (source == own && matrix.dtype == kFloat32 && operand == kFloat32) {
      found = reinterpret_cast<const float*>(source);
      return;
    }
    for (int64_t i = 0; i < count || i % kStep; i += kLanes) {
      const Floats x = format.load(source + i);
      write(spare + i, matrix.dtype == operand ? x : rounded_to(operand, x));
    }
  });
  return found;
}

float dot(const float* a, const float* b, int64_t count) {
  Floats sums[kUnroll] = {};
  for (int64_t i = 0; i < count; i += kStep)
    for (int u = 0; u < kUnroll; ++u)
      sums[u] += read<Floats>(a + i + u * kLanes) * read<Floats>(b + i + u * kLanes);
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void project(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  const auto& [starts, columns, values] = call.sparse;
  const int operand = call.input.dtype;
  alignas(64) float of_input[kBlock], of_weight[kBlock];
  for (int64_t row = begin; row < end; ++row) {
    const int64_t low = starts[row], high = starts[row + 1];
    for (int64_t i = low; i < high; ++i) values[i] = 0;
    for (int64_t first = 0; low < high && first < call.hidden; first += kBlock) {
      const int64_t count = smaller(kBlock, call.hidden - first);
      const float* input = floats_of(call.input, row, first, count, operand, of_input);
      for (int64_t i = low; i < high; ++i)
        values[i] += dot(input, floats_of(call.dense, columns[i], first, count, operand, of_weight), count);
    }
    for (int64_t i = low; i < high; ++i) {
      if (call.bias)
        with_format(operand, [&, values = values, columns = columns](auto format) {
          using Format = decltype(format);
          values[i] += load_one<Format>(static_cast<const typename Format::Element*>(call.bias) + columns[i]);
        });
      values[i] = rounded_to(call.plan.dtype, splat(values[i]))[0];
    }
  }
}

// Of a row of the product, whose columns are contiguous.
template <class Format>
void multiply_row(const SupportCall& call, int64_t row) {
  using Element = typename Format::Element;
  Element* out = row_at<Element>(call.product.rows, row);
  const int64_t low = call.sparse.starts[row], high = call.sparse.starts[row + 1];
  if (low == high) return zero_rest(out, 1, call.accumulate ? call.hidden : 0, call.hidden);
  alignas(64) float spare[kBlock];
  alignas(64) double sums[kBlock];  // a common class adds up thousands of tokens
  alignas(64) Element result[kBlock];
  for (int64_t first = 0; first < call.hidden; first += kBlock) {
    const int64_t count = smaller(kBlock, call.hidden - first);
    const float* old = call.accumulate ? floats_of(call.product, row, first, count, kFloat32, spare) : nullptr;
    for (int64_t k = 0; k < count; ++k) sums[k] = old ? old[k] : 0;
    for (int64_t i = low; i < high; ++i) {
      const double value = call.sparse.values[i];
      const float* factor = floats_of(call.dense, call.sparse.columns[i], first, count, call.operand, spare);
      for (int64_t k = 0; k < count; ++k) sums[k] += value * factor[k];
    }
    for (int64_t k = 0; k < count; ++k) spare[k] = float(sums[k]);
    for (int64_t k = count; k % kLanes; ++k) spare[k] = 0;
    for (int64_t k = 0; k < count; k += kLanes) Format::store(result + k, read<Floats>(spare + k));
    std::memcpy(out + first, result, count * sizeof(Element));
  }
}

void multiply(int64_t begin, int64_t end, void* context) {
  const SupportCall& call = call_of(context);
  with_format(call.product.dtype, [&](auto format) {
    for (int64_t row = begin; row < end; ++row) multiply_row<decltype(format)>(call, row);
  });
}

}  // namespace

const SupportKernels SHARDLOSS_TABLE(support_kernels_, SHARDLOSS_SET) = {pattern,  gather,  project, statistics,
                                                                         gradient, scatter, multiply};

}  // namespace shardloss
