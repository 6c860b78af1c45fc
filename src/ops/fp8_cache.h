// Writes and reads the entries of an FP8 cache. Each entry finds its own scales as it is written, so there is
// no calibration for a refit to outdate, and a token's codes do not depend on its batch.
#pragma once

#include "core/carver.h"
#include "ops/attention_op.h"

namespace expertly {

// A scale is a whole BF16, so that a GPU multiplies two codes by it at once. A value that is not finite makes
// its scale infinite, and so all of its part NaN.
template <class Team>
EX_HD void encode_entry(Team team, const KvCache& cache, const bf16* x, uint8_t* entry) {
  for (int part = 0; part < 2; ++part) {
    const int first = (part == 0 ? 0 : cache.split) + team.rank();
    const int end = part == 0 ? cache.split : cache.width;
    float amax = 1e-30F;
    for (int i = first; i < end; i += team.size()) {
      const auto value = static_cast<float>(x[i]);
      amax = max(amax, is_nan(value) ? INFINITY : fabsf(value));
    }
    const auto scale = static_cast<float>(bf16(team.max(amax) / kE4m3Max));
    const float inverse = 1 / scale;
    for (int i = first; i < end; i += team.size()) entry[i] = to_e4m3(static_cast<float>(x[i]) * inverse);
    if (team.rank() == 0) *reinterpret_cast<float*>(entry + cache.scale_offset(first)) = scale;
  }
}

// Moves one of the entries that a RopeOp has staged into the cache. `index` counts tokens times heads.
template <class Team>
EX_HD void encode_staged(Team team, const RopeOp& op, int64_t index) {
  const KvCache& cache = op.cache;
  encode_entry(team, cache, op.staged + index * cache.width,
               cache.bytes(op.batch.cache_slots[index / cache.heads], static_cast<int>(index % cache.heads)));
}

// A job that copies the pages of a batch's prompts into a BF16 cache of their own, for kernels that read no
// FP8.
struct DecodePromptPages {
  static constexpr size_t kMaxBytes = size_t{256} << 20;

  Batch batch;
  KvCache from, to;
  int *pages, *page_starts;

  // How many pages a copy may have.
  static int most_pages(const KvCache& cache) {
    return static_cast<int>(kMaxBytes / (sizeof(bf16) * cache.heads * kPageTokens * cache.width));
  }

  DecodePromptPages(Carver& scratch, const AttentionOp& op, int room)
      : batch(op.batch),
        from(op.cache),
        to{scratch.take<bf16>(size_t{1} * room * from.heads * kPageTokens * from.width), from.heads,
           from.width, room},
        pages(scratch.take<int>(room)),
        page_starts(scratch.take<int>(room)) {}

  // The same attention over the copy. Its decoding sequences have no pages there.
  AttentionOp over_copy(AttentionOp op) const {
    op.cache = to;
    op.batch.pages = pages;
    op.batch.page_starts = page_starts - batch.decoding;
    return op;
  }

  int64_t tasks() const { return int64_t{batch.prompt_pages} * from.heads; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const auto index = static_cast<int>(task / from.heads), head = static_cast<int>(task % from.heads);
    const int* starts = batch.page_starts + batch.decoding;
    if (head == 0 && team.rank() == 0) {
      pages[index] = index;
      if (index < batch.sequences - batch.decoding) page_starts[index] = starts[index] - starts[0];
    }
    const uint8_t* entries = from.bytes(batch.pages[starts[0] + index] * kPageTokens, head);
    bf16* copies = to.entry(index * kPageTokens, head);
    for (int i = team.rank(); i < kPageTokens * from.width; i += team.size()) {
      const uint8_t* entry = entries + i / from.width * from.entry_bytes();
      const int column = i % from.width;
      copies[i] = bf16(from_e4m3(entry[column]) * from.scale(entry, column));
    }
  }
};

}  // namespace expertly
