#include "model/mixers/expansion.h"

#include <algorithm>

#include "core/check.h"

namespace expertly {
namespace {

constexpr int kProductKeys = 32768;  // at a time, which bounds the product's own scratch

}  // namespace

struct Expansion::Buffers {
  int* slots;
  bf16* entries;

  Buffers(Carver& scratch, const Expansion& expansion)
      : slots(scratch.take<int>(expansion.capacity_)),
        entries(scratch.take<bf16>(expansion.capacity_ * expansion.head_width())) {}
};

Expansion::Expansion(const Backend& backend, const ExpandedAttentionOp& shape, const Weights& up, int context,
                     size_t most_bytes)
    : backend_(&backend), shape_(shape), up_(up) {
  if (!backend.why_not(shape).empty() || head_width() % up.row_granule() != 0) return;
  capacity_ = std::min(round_up(int64_t{context}, kPageTokens) * shape.absorbed.heads,
                       static_cast<int64_t>(most_bytes / (sizeof(bf16) * head_width())));
  if (const KvCache& cache = shape.absorbed.cache; cache.is_fp8())
    decoded_pages_ = min(static_cast<int>(capacity_ / kPageTokens), DecodePromptPages::most_pages(cache));
}

size_t Expansion::scratch_bytes(int max_length) const {
  if (capacity_ == 0) return 0;
  ExpandedAttentionOp attention = shape_;
  attention.absorbed.batch.max_length = max_length;
  const LinearOp product{up_, static_cast<int>(std::min<int64_t>(capacity_, kProductKeys))};
  return carved_size<Buffers>(*this) + carved_size<DecodePromptPages>(shape_.absorbed, decoded_pages_) +
         std::max(backend_->scratch_bytes(product), backend_->scratch_bytes(attention));
}

bool Expansion::pays(const Batch& batch) const {
  const int64_t keys = int64_t{batch.prompt_pages} * kPageTokens;
  const int64_t rank = shape_.absorbed.value_width;
  // The absorbed form puts each token through the same weights.
  const int64_t cost = (keys - (batch.tokens - batch.decoding)) * rank * head_width();
  return keys <= most_keys() && cost < batch.prompt_pairs * (2 * rank - head_width());
}

void Expansion::emit(Program& program, AttentionOp absorbed, const bf16* queries, int64_t query_stride,
                     bf16* y) const {
  const int64_t keys = int64_t{absorbed.batch.prompt_pages} * kPageTokens;
  EX_CHECK(keys > 0 && keys <= most_keys(), "cannot expand {} keys: there is room for 1 to {}", keys,
           most_keys());
  const Program::Scope scope(program);
  const Buffers buffers(program.buffers(), *this);
  if (absorbed.cache.is_fp8()) {
    const DecodePromptPages decode(program.buffers(), absorbed, decoded_pages_);
    program.add(decode);
    absorbed = decode.over_copy(absorbed);
  }
  program.add(ListPromptSlots{absorbed.batch, buffers.slots});

  ExpandedAttentionOp op{absorbed,        0, 0, shape_.key_width, shape_.value_width, queries, query_stride,
                         buffers.entries, y};
  for (auto groups = ceil_div(absorbed.heads, capacity_ / keys); groups > 0; --groups) {
    op.heads = static_cast<int>((absorbed.heads - op.first_head) / groups);
    const Weights weights = up_.slice(op.first_head * head_width(), op.heads * head_width());
    for (int64_t first = 0; first < keys; first += kProductKeys) {
      program.add(LinearOp{.weights = weights,
                           .tokens = static_cast<int>(std::min<int64_t>(keys - first, kProductKeys)),
                           .x = absorbed.cache.entry(0, 0),
                           .x_stride = absorbed.cache.width,
                           .y = buffers.entries + first * weights.rows,
                           .y_stride = weights.rows,
                           .x_rows = buffers.slots + first});
    }
    program.add(op);
    op.first_head += op.heads;
  }
}

}  // namespace expertly
