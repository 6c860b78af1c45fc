// Attention for one token at a time. Heads that share their keys go through them together, and a head's sums
// take the same order whatever its company.
#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "core/check.h"
#include "core/parallel.h"
#include "ops/fp8_cache.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/contrib/math/math-inl.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {
namespace {

// A tile of sums is heads by keys, or heads by vectors of a value, and must fit in the registers.
constexpr int kTileHeads = EX_AVX512 || HWY_ARCH_ARM ? 4 : 2;
constexpr int kTileKeys = 4;
constexpr int kTileVectors = 4;
constexpr int kCachedKeys = 32;     // whose values stay in the nearest cache while their columns take turns
constexpr float kVanishing = -200;  // its exponential is zero

// Some columns of every key's entry. In FP8 they share a scale.
struct Columns {
  const void* const* entries;
  int first, count;
  const void* const* scales = nullptr;  // of every key, both parts'
  int part = 0;

  int padded() const { return round_up(count, kLanes); }
};

// Those columns of one entry.
template <class Element>
struct Row {
  const Element* elements;
  float scale;

  HWY_INLINE static Row of(const Columns& columns, int key) {
    const auto* entry = static_cast<const Element*>(columns.entries[key]);
    if constexpr (std::is_same_v<Element, bf16>) return {entry + columns.first, 1};
    return {entry + columns.first,
            static_cast<float>(static_cast<const bf16*>(columns.scales[key])[columns.part])};
  }

  HWY_INLINE Vector load(int col) const {
    if constexpr (std::is_same_v<Element, bf16>) {
      return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Floats>(),
                                              reinterpret_cast<const hwy::bfloat16_t*>(elements + col)));
    } else {
      return load_fp8<E2m5>(elements + col, scale);
    }
  }

  Vector load_until(int col, int end) const {
    std::array<Element, kLanes> padded{};
    std::copy(elements + col, elements + end, padded.begin());
    return Row{padded.data(), scale}.load(0);
  }
};

// Each head's floats, padded to whole vectors.
struct HeadRows {
  float* data;
  int64_t stride;

  float* operator[](int head) const { return data + head * stride; }
};

// Adds each query's product with each key to its score.
template <class Row, int kHeads>
void add_scores(HeadRows queries, const Columns& keys, int count, HeadRows scores) {
  const int whole = keys.count / kLanes * kLanes;
  for (int first = 0; first < count; first += kTileKeys) {
    Row key[kTileKeys];
#pragma GCC unroll 4
    for (int k = 0; k < kTileKeys; ++k) key[k] = Row::of(keys, min(first + k, count - 1));
    Vector sums[kHeads][kTileKeys];
#pragma GCC unroll 16
    for (int i = 0; i < kHeads * kTileKeys; ++i) sums[i / kTileKeys][i % kTileKeys] = hn::Zero(kFloats);
    const auto accumulate = [&](int col, const auto& read) HWY_ATTR {
#pragma GCC unroll 4
      for (int k = 0; k < kTileKeys; ++k) {
        const Vector values = read(key[k], col);
#pragma GCC unroll 4
        for (int h = 0; h < kHeads; ++h)
          sums[h][k] = hn::MulAdd(hn::LoadU(kFloats, queries[h] + col), values, sums[h][k]);
      }
    };
    for (int col = 0; col < whole; col += kLanes)
      accumulate(col, [](Row row, int at) HWY_ATTR { return row.load(at); });
    if (whole < keys.count)
      accumulate(whole, [&](Row row, int at) HWY_ATTR { return row.load_until(at, keys.count); });
#pragma GCC unroll 4
    for (int h = 0; h < kHeads; ++h) {
      float totals[kTileKeys];
      store_sums(sums[h][0], sums[h][1], sums[h][2], sums[h][3], totals);
      for (int k = 0; k < kTileKeys; ++k) scores[h][first + k] += totals[k];
    }
  }
}

// Turns scores into weights, and returns their sum with the sink's.
float exponentiate(float* scores, int count, float scale, float sink) {
  for (int i = 0; i < count; ++i) scores[i] *= scale;
  std::fill(scores + count, scores + round_up(count, kLanes), -INFINITY);
  Vector top = hn::Set(kFloats, sink);
  for (int i = 0; i < count; i += kLanes) top = hn::Max(top, hn::LoadU(kFloats, scores + i));
  top = hn::MaxOfLanes(kFloats, top);
  Vector total = hn::Zero(kFloats);
  for (int i = 0; i < count; i += kLanes) {
    const Vector power = hn::Sub(hn::LoadU(kFloats, scores + i), top);
    // Exp would turn a NaN into zero.
    const Vector weights = hn::IfThenElse(hn::IsNaN(power), power,
                                          hn::Exp(kFloats, hn::Max(power, hn::Set(kFloats, kVanishing))));
    hn::StoreU(weights, kFloats, scores + i);
    total = hn::Add(total, weights);
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, total)) + expf(sink - hn::GetLane(top));
}

template <class Row, int kHeads, int kVectors, class Read>
HWY_INLINE void mix_tile(HeadRows weights, const Columns& values, int first, int end, int col, HeadRows mixed,
                         const Read& read) {
  Vector sums[kHeads][kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kHeads * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = hn::LoadU(kFloats, mixed[i / kVectors] + col + i % kVectors * kLanes);
  for (int key = first; key < end; ++key) {
    const Row row = Row::of(values, key);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Vector value = read(row, col + v * kLanes);
#pragma GCC unroll 4
      for (int h = 0; h < kHeads; ++h)
        sums[h][v] = hn::MulAdd(hn::Set(kFloats, weights[h][key]), value, sums[h][v]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kHeads * kVectors; ++i)
    hn::StoreU(sums[i / kVectors][i % kVectors], kFloats, mixed[i / kVectors] + col + i % kVectors * kLanes);
}

// Adds the weighted values to `mixed`.
template <class Row, int kHeads>
void mix(HeadRows weights, const Columns& values, int count, HeadRows mixed) {
  const auto whole = [](Row row, int at) HWY_ATTR { return row.load(at); };
  for (int first = 0; first < count; first += kCachedKeys) {
    const int end = min(first + kCachedKeys, count);
    int col = 0;
    for (; col + kTileVectors * kLanes <= values.count; col += kTileVectors * kLanes)
      mix_tile<Row, kHeads, kTileVectors>(weights, values, first, end, col, mixed, whole);
    for (; col + kLanes <= values.count; col += kLanes)
      mix_tile<Row, kHeads, 1>(weights, values, first, end, col, mixed, whole);
    if (col == values.count) continue;
    mix_tile<Row, kHeads, 1>(weights, values, first, end, col, mixed,
                             [&](Row row, int at) HWY_ATTR { return row.load_until(at, values.count); });
  }
}

// What a token sees, and asks, through one head of the cache.
struct View {
  struct KeyPart {
    const bf16* queries;  // of head 0
    int64_t query_step;
    Columns keys;
  };

  int count;  // of keys
  std::array<KeyPart, 2>
      parts;  // of a key: MLA's rotary one is apart if it is expanded, or has its own scale
  Columns values;
  bf16* y;  // of head 0
};

View view_of(const AttentionOp& op, const ExpandedAttentionOp* expanded, int token, int head,
             const void** cached) {
  const Batch& batch = op.batch;
  const auto sequence = std::upper_bound(batch.token_starts, batch.token_starts + batch.sequences, token) -
                        batch.token_starts - 1;
  const int* pages = batch.pages + batch.page_starts[sequence];
  const int end = batch.positions[token] + 1;
  const int first = op.window > 0 ? max(end - op.window, 0) : 0;
  const int count = end - first;
  EX_ASSERT(end <= batch.max_length);

  const int cache_head = head / op.group();
  const void** own = cached + count;  // FP8's scales, or expanded entries
  const int64_t row_bytes = op.cache.row_bytes();
  for (int key = first; key < end;) {
    const int slot = pages[key / kPageTokens] * kPageTokens + key % kPageTokens;
    const int in_page = min(end, round_up(key + 1, kPageTokens)) - key;
    const uint8_t* entries = op.cache.bytes(slot, cache_head);
    const bf16* scales = op.cache.scales(slot, cache_head);
    for (int64_t i = 0; i < in_page; ++i, ++key) {
      cached[key - first] = entries + i * row_bytes;
      if (op.cache.is_fp8()) own[key - first] = scales + 2 * i;
    }
  }
  const int64_t place = int64_t{token} * op.heads;
  const bf16* queries = op.queries + place * op.key_width;
  if (!expanded) {
    const auto columns = [&](int from, int to) {
      return Columns{cached, from, to - from, own, from < op.cache.split ? 0 : 1};
    };
    const int split = op.cache.is_fp8() ? op.cache.split : op.key_width;
    return {count,
            {{{queries, op.key_width, columns(0, split)},
              {queries + split, op.key_width, columns(split, op.key_width)}}},
            columns(op.value_column, op.value_column + op.value_width),
            op.y + place * op.value_width};
  }

  const int64_t row =
      int64_t{batch.page_starts[sequence] - batch.page_starts[batch.decoding]} * kPageTokens + first;
  const int width = expanded->key_width + expanded->value_width;
  for (int key = 0; key < count; ++key)
    own[key] = expanded->entries + ((row + key) * expanded->heads + head - expanded->first_head) * width;
  const int rotary = expanded->rotary_width();
  return {count,
          {{{expanded->queries + token * expanded->query_stride,
             expanded->key_width + rotary,
             {own, 0, expanded->key_width}},
            {queries + op.value_width, op.key_width, {cached, op.value_width, rotary}}}},
          {own, expanded->key_width, expanded->value_width},
          expanded->y + place * expanded->value_width};
}

template <class Row, int kHeads>
void attend_tiles(const AttentionOp& op, const View& view, int head, int end, float* memory) {
  for (; head + kHeads <= end; head += kHeads) {
    const int64_t keys = round_up(view.count, kMaxLanes);
    const int64_t width =
        std::max({view.parts[0].keys.padded(), view.parts[1].keys.padded(), view.values.padded()});
    std::fill_n(memory, kHeads * (keys + width), 0.0F);
    const HeadRows scores{memory, keys};
    const HeadRows rows{scores[kHeads], width};  // the queries, and then the outputs

    for (const auto& [queries, step, columns] : view.parts) {
      if (columns.count == 0) continue;
      for (int h = 0; h < kHeads; ++h) {
        for (int i = 0; i < columns.count; ++i)
          rows[h][i] = static_cast<float>(queries[(head + h) * step + i]);
      }
      add_scores<Row, kHeads>(rows, columns, view.count, scores);
      std::fill(rows[0], rows[kHeads], 0.0F);
    }
    float totals[kHeads];
    for (int h = 0; h < kHeads; ++h)
      totals[h] = exponentiate(scores[h], view.count, op.scale, op.sinks ? op.sinks[head + h] : -INFINITY);
    mix<Row, kHeads>(scores, view.values, view.count, rows);
    for (int h = 0; h < kHeads; ++h) {
      bf16* y = view.y + int64_t{head + h} * view.values.count;
      for (int i = 0; i < view.values.count; ++i) y[i] = bf16(rows[h][i] / totals[h]);
    }
  }
  if constexpr (kHeads > 1) attend_tiles<Row, kHeads / 2>(op, view, head, end, memory);
}

}  // namespace

void attend_heads(const AttentionOp& op, const ExpandedAttentionOp* expanded, int token, int head, int count,
                  const AttentionBuffers& buffers) {
  static_assert(kTileHeads <= AttentionBuffers::kMaxHeads);
  const auto attend =
      op.cache.is_fp8() ? attend_tiles<Row<int8_t>, kTileHeads> : attend_tiles<Row<bf16>, kTileHeads>;
  attend(op, view_of(op, expanded, token, head, buffers.entries), head, head + count, buffers.rows);
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(attend_heads);

namespace {

// The scratch is sized once, so this must never grow.
int attention_threads() {
  static const int threads = thread_count();
  return threads;
}

size_t bytes_per_thread(const AttentionOp& op, const ExpandedAttentionOp* expanded) {
  return carved_size<AttentionBuffers>(op, expanded);
}

struct HeadsOfToken {
  int token, first, count;
};

template <class HeadsOf>
void attend_tasks(const AttentionOp& op, const ExpandedAttentionOp* expanded, std::byte* scratch,
                  int64_t tasks, const HeadsOf& heads_of) {
  const size_t each = bytes_per_thread(op, expanded);
  share_out(tasks, min(thread_count(), attention_threads()), [&](int64_t task, int thread) {
    Carver own(scratch + thread * each);
    const auto [token, first, count] = heads_of(task);
    HWY_DYNAMIC_DISPATCH(attend_heads)(op, expanded, token, first, count,
                                       AttentionBuffers(own, op, expanded));
  });
}

}  // namespace

size_t attention_scratch_bytes(const AttentionOp& op) {
  return attention_threads() * bytes_per_thread(op, nullptr);
}

size_t attention_scratch_bytes(const ExpandedAttentionOp& op) {
  return attention_threads() * bytes_per_thread(op.absorbed, &op);
}

void attend(const AttentionOp& op, std::byte* scratch) {
  const int tokens = op.batch.tokens;
  const int group = op.group();
  // A task takes as much of a group as leaves every thread some work.
  const int64_t fair = int64_t{tokens} * op.heads / thread_count();
  const auto heads = static_cast<int>(std::clamp<int64_t>(fair, 1, group));
  const int pieces = ceil_div(group, heads);
  attend_tasks(op, nullptr, scratch, int64_t{op.cache.heads} * pieces * tokens, [&](int64_t task) {
    const auto piece = static_cast<int>(task / tokens);
    const int first = piece % pieces * heads;
    return HeadsOfToken{static_cast<int>(task % tokens), piece / pieces * group + first,
                        min(heads, group - first)};
  });
}

void attend(const ExpandedAttentionOp& op, std::byte* scratch) {
  const Batch& batch = op.absorbed.batch;
  const int tokens = batch.tokens - batch.decoding;
  attend_tasks(op.absorbed, &op, scratch, int64_t{op.heads} * tokens, [&](int64_t task) {
    return HeadsOfToken{batch.decoding + static_cast<int>(task % tokens),
                        op.first_head + static_cast<int>(task / tokens), 1};
  });
}

}  // namespace expertly::cpu
#endif
