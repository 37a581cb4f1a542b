// The kernels for the k most probable classes. The k largest logits lie in the k blocks with the
// largest maxima, so only those are read again.
#include <algorithm>
#include <functional>
#include <vector>

#include "rows.h"

namespace shardloss {
namespace {

// A value and its index as one number: larger for a larger value, and on a tie for a lower index.
using Key = uint64_t;

Key key_of(float x, int64_t index) {
  if (x != x) x = kInfinity;
  const uint32_t bits = read<uint32_t>(&x), size = bits & 0x7FFFFFFFu;
  return Key(bits >> 31 ? 0x80000000u - size : 0x80000000u + size) << 32 | ~uint32_t(index);
}

int64_t index_of(Key key) { return ~uint32_t(key); }

// The k largest of the keys that it is offered.
class Largest {
 public:
  explicit Largest(int64_t k) : k_(k) {}

  // No key up to `floor` will be wanted.
  void restart(Key floor) { keys_.clear(), floor_ = floor; }

  void offer(Key key) {
    if (key <= floor_) return;
    keys_.push_back(key);
    if (keys_.size() == 2 * k_) trim();
  }

  const std::vector<Key>& descending() {
    if (keys_.size() > k_) trim();
    std::sort(keys_.begin(), keys_.end(), std::greater<>());
    return keys_;
  }

 private:
  void trim() {
    std::nth_element(keys_.begin(), keys_.begin() + (k_ - 1), keys_.end(), std::greater<>());
    keys_.resize(k_);
    floor_ = keys_.back();
  }

  const size_t k_;
  std::vector<Key> keys_;
  Key floor_ = 0;
};

template <class Format>
void select_row(const TopCall& call, int64_t row, Largest& blocks, Largest& columns) {
  const Plan& plan = call.plan;
  const auto logit = [&](int64_t column) {
    const auto* logits = row_at<const typename Format::Element>(call.logits, row);
    return load_one<Format>(logits + column * call.logits.stride);
  };
  const auto offer = [&](int64_t low, int64_t high) {
    for (int64_t column = low; column < high; ++column) columns.offer(key_of(logit(column), column));
  };
  const int64_t whole = plan.blocks ? plan.valid_width / plan.block : 0;
  blocks.restart(0);
  for (int64_t block = 0; block < whole; ++block)
    blocks.offer(key_of(call.maxima[row * plan.blocks + block], block));
  const std::vector<Key>& chosen = blocks.descending();
  // Each chosen block has a logit as large as the last one's maximum.
  columns.restart(chosen.empty() ? 0 : chosen.back() >> 32 << 32);
  for (const Key key : chosen) offer(index_of(key) * plan.block, (index_of(key) + 1) * plan.block);
  offer(whole * plan.block, plan.valid_width);

  float *out = call.candidates + row * plan.k * 2, *const end = out + plan.k * 2;
  for (const Key key : columns.descending())
    *out++ = logit(index_of(key)), *out++ = float(plan.start + index_of(key));
  while (out != end) *out++ = -kInfinity, *out++ = float(plan.no_class);
}

}  // namespace

void select_top(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const TopCall*>(context);
  Largest blocks(call.plan.k), columns(call.plan.k);
  with_format(call.plan.dtype, [&](auto format) {
    for (int64_t row = begin; row < end; ++row) select_row<decltype(format)>(call, row, blocks, columns);
  });
}

// Each rank's list is in order, so the next class is the best of the lists' heads.
void merge_top(int64_t begin, int64_t end, void* context) {
  const auto& call = *static_cast<const TopCall*>(context);
  const Plan& plan = call.plan;
  const auto is_worse = [](const float* a, const float* b) {
    return key_of(a[0], int64_t(a[1])) < key_of(b[0], int64_t(b[1]));
  };
  std::vector<const float*> heads(plan.world);
  for (int64_t row = begin; row < end; ++row) {
    const LogSoftmax log_softmax(call.saved + row * plan.saved.size, token_at(call.targets, plan, row), plan);
    for (int64_t rank = 0; rank < plan.world; ++rank)
      heads[rank] = call.candidates + (rank * call.targets.rows + row) * plan.k * 2;
    for (int64_t i = row * plan.k; i < (row + 1) * plan.k; ++i) {
      const float*& best = *std::max_element(heads.begin(), heads.end(), is_worse);
      call.logprobs[i] = log_softmax(softcapped(best[0], plan));
      call.ids[i] = int64_t(best[1]);
      best += 2;
    }
  }
}

}  // namespace shardloss
