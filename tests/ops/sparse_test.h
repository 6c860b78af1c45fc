// Random steps for the sparse operations, and what they should give.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/team.h"
#include "support/backend_test.h"

namespace expertly::testing {

using Norm = HeadRule::Norm;

// The last `tokens` positions of a sequence of `length`. Drafts count as sequences that share its block
// table.
struct Span {
  int length, tokens;
  bool verifies = false;
};

struct Token {
  int sequence, position;
};

// A cache on the device, and each sequence's entries. The rest of it is NaN.
struct Blocks {
  BlockCache cache;
  std::vector<std::vector<Vector>> entries;
};

struct AttentionShape {
  int heads, kv_heads, key_width, value_column, value_width;
  int block_bits = 0, budget = 0;  // with no budget, all blocks
  int window = 0;
  DType dtype = DType::bf16;
};

inline std::vector<Span> mixed_step() {
  return {{1, 1}, {300, 1}, {130, 3, true}, {64, 1}, {200, 21}, {37, 37}};
}

class Sparse : public BackendTest {
 protected:
  // Every call shuffles the pages anew, as each cache group has its own.
  Batch lay_out(const std::vector<Span>& spans) {
    tokens_.clear();
    starts_ = {0};
    for (const Span& span : spans) starts_.push_back(starts_.back() + ceil_div(span.length, kPageTokens));
    pages_.resize(starts_.back());
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::shuffle(pages_, generator_);

    Batch batch{.pages = upload(pages_), .max_length = std::ranges::max(spans, {}, &Span::length).length};
    std::vector<int> positions, slots, token_starts, page_starts;
    for (int s = 0; s < std::ssize(spans); ++s) {
      const bool decodes = spans[s].tokens == 1 || spans[s].verifies;
      for (int i = 0; i < spans[s].tokens; ++i, ++batch.tokens) {
        tokens_.push_back({s, spans[s].length - spans[s].tokens + i});
        positions.push_back(tokens_.back().position);
        slots.push_back(slot_of(s, positions.back()));
        if (i > 0 && !decodes) continue;
        token_starts.push_back(batch.tokens);
        page_starts.push_back(starts_[s]);
      }
      (decodes ? batch.decoding : batch.prompt_pages) +=
          decodes ? spans[s].tokens : starts_[s + 1] - starts_[s];
    }
    batch.sequences = static_cast<int>(token_starts.size());
    batch.verifies = std::ranges::any_of(spans, &Span::verifies);
    int longest = 0;
    int64_t total = 0;
    for (const int position : std::span(positions).first(batch.decoding)) {
      longest = max(longest, position + 1);
      total += position + 1;
    }
    batch.note_decoding_lengths(longest, total);
    token_starts.push_back(batch.tokens);
    batch.positions = upload(positions);
    batch.cache_slots = upload(slots);
    batch.token_starts = upload(token_starts);
    batch.page_starts = upload(page_starts);
    return batch;
  }

  int slot_of(int sequence, int position) const {
    return pages_[starts_[sequence] + position / kPageTokens] * kPageTokens + position % kPageTokens;
  }

  int64_t row_of(int sequence, int index, int block) const {
    const int slot = slot_of(sequence, (index + 1) * block - 1);
    return int64_t{slot / kPageTokens} * max(kPageTokens / block, 1) + slot % kPageTokens / block;
  }

  size_t fp8_bytes(int width, int block) const {
    return pages_.size() *
           CacheSpec{.heads = 1, .width = width, .dtype = DType::u8, .tokens_per_entry = block}.page_bytes();
  }

  // Sums of their products are exact in float32, and often equal.
  Vector small_integers(size_t count, int most) {
    Vector values(count);
    for (double& value : values) value = random_int(-most, most);
    return values;
  }

  template <class Draw>
  Blocks fill(const std::vector<Span>& spans, int width, int block_bits, Draw draw) {
    Blocks blocks{{lay_out(spans), nullptr, width, block_bits}, {}};
    const int block = 1 << block_bits;
    Vector stored(pages_.size() * max(kPageTokens / block, 1) * width, NAN);
    for (int s = 0; s < std::ssize(spans); ++s) {
      std::vector<Vector>& own = blocks.entries.emplace_back();
      for (int i = 0; i < spans[s].length / block; ++i)
        std::ranges::copy(own.emplace_back(draw(width)), stored.begin() + row_of(s, i, block) * width);
    }
    blocks.cache.data = upload(cast_to<bf16>(stored));
    return blocks;
  }

  Blocks fill(const std::vector<Span>& spans, int width, int block_bits) {
    return fill(spans, width, block_bits, [&](int count) { return random(count); });
  }

  // ---- Rules

  HeadRule make_rule(Norm norm, int width, int rotary, bool interleaved, bool rotates_last) {
    weight_ = norm == Norm::none ? Vector(width, 1) : random(width);
    bias_ = norm == Norm::layer ? random(width) : Vector(width, 0);
    frequencies_.clear();
    for (int i = 0; i < rotary / 2; ++i) frequencies_.push_back(static_cast<float>(std::pow(0.8, i)));
    return {norm,
            norm == Norm::none ? nullptr : upload(cast_to<float>(weight_)),
            norm == Norm::layer ? upload(cast_to<float>(bias_)) : nullptr,
            1e-2F,
            {rotary > 0 ? upload(cast_to<float>(frequencies_)) : nullptr, rotary, interleaved},
            rotates_last ? width - rotary : 0};
  }

  Vector ruled(const HeadRule& rule, Vector x, int position) const {
    if (rule.norm == Norm::layer) {
      const double mean = std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
      for (double& value : x) value -= mean;
    }
    if (rule.norm != Norm::none) x = reference::rms_norm(x, weight_, rule.eps);
    std::ranges::transform(x, bias_, x.begin(), std::plus());
    std::ranges::copy(reference::rotate(slice(x, rule.rotary_column, rule.rope.width), frequencies_,
                                        rule.backwards ? -position : position, rule.rope.interleaved, 1),
                      x.begin() + rule.rotary_column);
    return x;
  }

  // ---- Selection

  // So many heads get weights of 1 to 65,536. Their scores are still exact, and differ in their last bytes
  // too.
  static constexpr int kGradedHeads = 5;

  void check_selection(const std::vector<Span>& spans, int heads, int width, int block_bits, int budget,
                       bool weighted, size_t score_bytes = SelectOp::kMaxScoreBytes) {
    SCOPED_TRACE(
        fmt::format("{} heads of {}, blocks of {}, budget {}", heads, width, 1 << block_bits, budget));
    const Blocks keys = fill(spans, width, block_bits, [&, drawn = 0, key = Vector()](int count) mutable {
      return drawn++ % key_repeats_ == 0 ? key = small_integers(count, 1) : key;
    });
    const size_t tokens = tokens_.size();
    const Vector queries = small_integers(tokens * heads * width, 1);
    Vector weights = weighted ? small_integers(tokens * heads, 2) : Vector(tokens * heads, 1);
    if (weighted && heads == kGradedHeads) {
      for (size_t i = 0; i < weights.size(); ++i) weights[i] = (i % 3 == 0 ? -1 : 1) * (1 << (i % heads * 4));
    }
    const SelectOp op{keys.cache,
                      heads,
                      budget,
                      upload(cast_to<bf16>(queries)),
                      int64_t{heads} * width,
                      weighted ? upload(cast_to<bf16>(weights)) : nullptr,
                      heads,
                      unwritten<int>(tokens * budget),
                      score_bytes};
    run(op);
    const std::vector<int> chosen = download(op.chosen, tokens * budget);
    for (int64_t t = 0; t < std::ssize(tokens_); ++t) {
      const auto [sequence, position] = tokens_[t];
      const auto seen = std::span(keys.entries[sequence]).first((position + 1) >> block_bits);
      std::vector<int> expected =
          reference::best_keys(slice(queries, t * heads * width, int64_t{heads} * width),
                               slice(weights, t * heads, heads), seen, budget);
      expected.resize(budget, -1);
      ASSERT_TRUE(std::ranges::equal(std::span(chosen).subspan(t * budget, budget), expected))
          << "token " << t;
    }
  }

  // ---- Attention

  // These two return what the entry then holds.
  Vector store_random_entry(const Fp8Entry& entry) {
    Vector values = random(entry.width);
    for (int i = entry.split; i < entry.width; ++i) values[i] /= 4;  // shows a scale in the wrong place
    encode_entry(SoloTeam{}, cast_to<bf16>(values).data(), entry);
    for (int i = 0; i < entry.width; ++i) values[i] = static_cast<float>(bf16(decode_element(entry, i)));
    return values;
  }

  Vector store_random_entry(const KvCache& cache, int slot, int head) {
    if (cache.is_fp8()) return store_random_entry(cache.fp8_entry(slot, head));
    Vector values = random(cache.width);
    std::ranges::copy(cast_to<bf16>(values), cache.entry(slot, head));
    return values;
  }

  Blocks fill_fp8(const std::vector<Span>& spans, int width, int block_bits, int split) {
    const Batch batch = lay_out(spans);
    const int block = 1 << block_bits;
    std::vector<uint8_t> stored(fp8_bytes(width, block), 0xFF);
    Blocks blocks{{batch, stored.data(), width, block_bits, DType::u8, split}, {}};
    for (int s = 0; s < std::ssize(spans); ++s) {
      std::vector<Vector>& own = blocks.entries.emplace_back();
      for (int i = 0; i < spans[s].length / block; ++i)
        own.push_back(store_random_entry(blocks.cache.fp8_entry(static_cast<int>(row_of(s, i, block)))));
    }
    blocks.cache.data = upload(stored);
    return blocks;
  }

  SparseAttentionOp prepare(const AttentionShape& shape, const std::vector<Span>& spans) {
    const int width = max(shape.key_width, shape.value_column + shape.value_width);
    const int split = shape.window > 0 ? width - 64 : shape.value_width;
    pooled_ = shape.window == 0 || shape.block_bits == 0 ? Blocks{}
              : shape.dtype == DType::u8                 ? fill_fp8(spans, width, shape.block_bits, split)
                                                         : fill(spans, width, shape.block_bits);
    const Batch batch = lay_out(spans);
    KvCache cache{nullptr, shape.kv_heads, width, starts_.back(), shape.dtype, split};
    std::vector<uint8_t> stored(
        pages_.size() * CacheSpec{.heads = shape.kv_heads, .width = width, .dtype = shape.dtype}.page_bytes(),
        0xFF);
    cache.data = stored.data();
    entries_.assign(spans.size() * shape.kv_heads, {});
    for (int i = 0; i < std::ssize(entries_); ++i) {
      const int s = i / shape.kv_heads;
      for (int position = 0; position < spans[s].length; ++position)
        entries_[i].push_back(store_random_entry(cache, slot_of(s, position), i % shape.kv_heads));
    }
    cache.data = upload(stored);

    chosen_.clear();
    std::vector<int> lists;
    for (const Token& token : tokens_) {
      std::vector<int> all((token.position + 1) >> shape.block_bits);
      std::iota(all.begin(), all.end(), 0);
      std::ranges::sample(all, std::back_inserter(chosen_.emplace_back()),
                          shape.budget > 0 ? shape.budget : INT32_MAX, generator_);
      std::ranges::copy(chosen_.back(), std::back_inserter(lists));
      lists.resize(chosen_.size() * shape.budget, INT32_MAX);
    }
    queries_ = random(tokens_.size() * shape.heads * shape.key_width);
    sinks_ = shape.window > 0 ? random(shape.heads, 3) : Vector(shape.heads, -INFINITY);
    return {{.batch = batch,
             .cache = cache,
             .heads = shape.heads,
             .key_width = shape.key_width,
             .value_column = shape.value_column,
             .value_width = shape.value_width,
             .scale = 2 / std::sqrt(static_cast<float>(shape.key_width)),
             .window = shape.window,
             .sinks = shape.window > 0 ? upload(cast_to<float>(sinks_)) : nullptr,
             .queries = upload(cast_to<bf16>(queries_)),
             .y = unwritten<bf16>(tokens_.size() * shape.heads * shape.value_width)},
            {shape.budget > 0 ? upload(lists) : nullptr, shape.budget, shape.block_bits},
            pooled_.cache};
  }

  Vector expected_row(const SparseAttentionOp& sparse, int64_t token, int head) const {
    const AttentionOp& op = sparse.attention;
    const auto [sequence, position] = tokens_[token];
    const int block = 1 << sparse.selection.block_bits;
    const std::vector<Vector>& own = entries_[sequence * op.cache.heads + head / op.group()];
    std::vector<Vector> keys, values;
    const auto see = [&](const Vector& entry) {
      keys.push_back(slice(entry, 0, op.key_width));
      values.push_back(slice(entry, op.value_column, op.value_width));
    };
    for (int i = 0; i <= position; ++i) {
      const bool selected = std::ranges::binary_search(chosen_[token], i / block);
      if (op.window > 0 ? i > position - op.window : selected || i / block == (position + 1) / block)
        see(own[i]);
      if (sparse.pooled.data && selected && i % block == 0) see(pooled_.entries[sequence][i / block]);
    }
    return reference::attend(slice(queries_, (token * op.heads + head) * op.key_width, op.key_width), keys,
                             values, op.scale, sinks_[head]);
  }

  // The reference is slow, so it judges two heads of each token. All the others must be finite.
  void check_attention(const AttentionShape& shape, const std::vector<Span>& spans) {
    SCOPED_TRACE(fmt::format("{} heads of {} in {}, blocks of {}, window {}, {} sequences", shape.heads,
                             shape.key_width, name_of(shape.dtype), 1 << shape.block_bits, shape.window,
                             spans.size()));
    const SparseAttentionOp op = prepare(shape, spans);
    ASSERT_EQ(backend().why_not(op), "");
    run(op);
    const Vector y = read(op.attention.y, tokens_.size() * shape.heads * shape.value_width);
    ASSERT_TRUE(std::ranges::all_of(y, [](double value) { return std::isfinite(value); }));
    Vector actual, expected;
    for (int64_t token = 0; token < std::ssize(tokens_); ++token) {
      for (const int head : {random_int(0, shape.heads - 1), shape.heads - 1}) {
        const Vector row = slice(y, (token * shape.heads + head) * shape.value_width, shape.value_width);
        const Vector wanted = expected_row(op, token, head);
        ASSERT_LT(reference::relative_error(row, wanted), 0.02) << "token " << token << ", head " << head;
        append(actual, row);
        append(expected, wanted);
      }
    }
    EXPECT_LT(reference::relative_error(actual, expected), 0.005);
  }

  int key_repeats_ = 1;
  std::vector<Token> tokens_;
  std::vector<int> starts_, pages_;
  Vector weight_, bias_, frequencies_;
  Blocks pooled_;
  std::vector<std::vector<Vector>> entries_;  // by sequence and KV head
  std::vector<std::vector<int>> chosen_;
  Vector queries_, sinks_;
};

}  // namespace expertly::testing
