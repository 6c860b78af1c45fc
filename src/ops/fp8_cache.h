// Writes and reads the entries of an FP8 cache. Each entry finds its own scales as it is written, so there is
// no calibration for a refit to outdate, and a token's codes do not depend on its batch.
#pragma once

#include "core/carver.h"
#include "ops/attention_op.h"

namespace expertly {

// The codes are E2M5: a sign, two bits of exponent with a bias of 1, and five of mantissa, with subnormals
// and no infinity or NaN. An entry's own scale leaves its exponents little to do, and with E4M3's three bits
// of mantissa, keys raised Granite's perplexity by up to 5%.
using E2m5 = MiniFloat<2, 5>;
constexpr float kE2m5Max = 7.875F;

// A scale is a BF16, so that a GPU multiplies two codes by it at once. A value that is not finite makes its
// scale infinite, and so its part NaN.
template <class Team>
EX_HD void encode_entry(Team team, const bf16* x, const Fp8Entry& entry) {
  EX_UNROLL for (int part = 0; part < 2; ++part) {
    const int first = (part == 0 ? 0 : entry.split) + team.rank();
    const int end = part == 0 ? entry.split : entry.width;
    float amax = 1e-30F;
    for (int i = first; i < end; i += team.size()) {
      const auto value = static_cast<float>(x[i]);
      amax = max(amax, is_nan(value) ? INFINITY : fabsf(value));
    }
    const bf16 scale(team.max(amax) * (1 / kE2m5Max));
    const float inverse = 1 / static_cast<float>(scale);
    for (int i = first; i < end; i += team.size())
      entry.codes[i] = static_cast<uint8_t>(E2m5::encode(static_cast<float>(x[i]) * inverse, kE2m5Max));
    if (team.rank() == 0) entry.scales[part] = scale;
  }
}

EX_HD float decode_element(const Fp8Entry& entry, int column) {
  return E2m5::decode(entry.codes[column]) * static_cast<float>(entry.scales[column < entry.split ? 0 : 1]);
}

// Moves one of the entries that a RopeOp has staged into the cache. `index` counts tokens times heads.
template <class Team>
EX_HD void encode_staged(Team team, const RopeOp& op, int64_t index) {
  const KvCache& cache = op.cache;
  const int slot = op.batch.cache_slots[index / cache.heads], head = static_cast<int>(index % cache.heads);
  encode_entry(team, op.staged + index * cache.width, cache.fp8_entry(slot, head));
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
    const int slot = batch.pages[starts[0] + index] * kPageTokens;
    const uint8_t* codes = from.bytes(slot, head);
    const bf16* scales = from.scales(slot, head);
    bf16* copies = to.entry(index * kPageTokens, head);
    const int run = (from.width | from.split) % 8 == 0 ? 8 : 1;
    for (int i = run * team.rank(); i < kPageTokens * from.width; i += run * team.size()) {
      const auto scale =
          static_cast<float>(scales[i / from.width * 2 + (i % from.width < from.split ? 0 : 1)]);
      run == 8 ? decode_run<8>(codes + i, scale, copies + i) : decode_run<1>(codes + i, scale, copies + i);
    }
  }

 private:
  // With one load and one store.
  template <int kRun>
  EX_HD static void decode_run(const uint8_t* from, float scale, bf16* to) {
    struct alignas(kRun) Codes {
      uint8_t at[kRun];
    };
    struct alignas(2 * kRun) Values {
      bf16 at[kRun];
    };
    const Codes codes = *reinterpret_cast<const Codes*>(from);
    Values values;
    EX_UNROLL for (int i = 0; i < kRun; ++i) values.at[i] = bf16(E2m5::decode(codes.at[i]) * scale);
    *reinterpret_cast<Values*>(to) = values;
  }
};

}  // namespace expertly
