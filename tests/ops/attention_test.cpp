#include <hwy/targets.h>

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/team.h"
#include "model/mixers/expansion.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

struct Heads {
  int query, kv, key_width, value_column, value_width;
  DType dtype = DType::bf16;  // of the cache

  bool latent() const { return value_column == 0; }
  int entry_width() const { return std::max(key_width, value_column + value_width); }
};

// The last `tokens` positions of a sequence of `length`.
struct Span {
  int length, tokens;
};

constexpr Heads kNarrow{8, 2, 64, 64, 64};
constexpr Heads kGrouped{16, 2, 128, 128, 128};
constexpr Heads kWide{16, 2, 256, 256, 256};
constexpr Heads kLatent{16, 1, 576, 0, 512};
constexpr Heads kShapes[] = {kNarrow,
                             kGrouped,
                             kLatent,
                             {3, 3, 128, 128, 128},
                             {7, 1, 64, 64, 64},
                             {9, 1, 128, 128, 128},
                             {20, 1, 24, 24, 24},
                             {20, 1, 96, 96, 96},
                             {2, 1, 256, 256, 256},
                             {5, 1, 48, 0, 32},
                             {8, 2, 64, 64, 64, DType::u8},
                             {16, 2, 128, 128, 128, DType::u8},
                             {4, 1, 256, 256, 256, DType::u8},
                             {16, 1, 576, 0, 512, DType::u8},
                             {4, 2, 640, 0, 512, DType::u8},
                             {20, 1, 24, 24, 24, DType::u8},
                             {5, 1, 48, 0, 32, DType::u8}};

class Attention : public BackendTest {
 protected:
  struct Token {
    int sequence, position;
  };

  // Returns what the entry then holds.
  Vector store_random_entry(const KvCache& cache, int slot, int head) {
    Vector values = random(cache.width);
    if (!cache.is_fp8()) {
      std::ranges::copy(cast_to<bf16>(values), cache.entry(slot, head));
      return values;
    }
    // A smaller second part shows a scale in the wrong place.
    for (int i = cache.split; i < cache.width; ++i) values[i] /= 4;
    encode_entry(SoloTeam{}, cast_to<bf16>(values).data(), cache.fp8_entry(slot, head));
    Vector rounded;
    for (int i = 0; i < cache.width; ++i) rounded.push_back(decode_element(cache.fp8_entry(slot, head), i));
    EXPECT_LT(reference::relative_error(rounded, values), 1.0 / 64);
    return rounded;
  }

  // Scatters the sequences over shuffled pages of a cache whose other entries are NaN.
  AttentionOp prepare(const Heads& heads, const std::vector<Span>& spans) {
    Batch batch{.sequences = static_cast<int>(spans.size())};
    while (batch.decoding < batch.sequences && spans[batch.decoding].tokens == 1) ++batch.decoding;
    std::vector<int> page_starts = {0};
    for (const Span& span : spans)
      page_starts.push_back(page_starts.back() + ceil_div(span.length, kPageTokens));
    std::vector<int> pages(page_starts.back());
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, generator_);

    KvCache cache{nullptr, heads.kv, heads.entry_width(), page_starts.back(), heads.dtype, heads.value_width};
    std::vector<uint8_t> stored(pages.size() * kPageTokens * heads.kv * cache.entry_bytes(), 0xFF);
    cache.data = stored.data();
    std::vector<int> positions;
    std::vector<int> slots;
    std::vector<int> token_starts = {0};
    entries_.assign(spans.size() * heads.kv, {});
    tokens_.clear();
    for (int s = 0; s < batch.sequences; ++s) {
      for (int position = 0; position < spans[s].length; ++position) {
        const int slot =
            pages[page_starts[s] + position / kPageTokens] * kPageTokens + position % kPageTokens;
        for (int head = 0; head < heads.kv; ++head)
          entries_[s * heads.kv + head].push_back(store_random_entry(cache, slot, head));
        if (position < spans[s].length - spans[s].tokens) continue;
        tokens_.push_back({s, position});
        positions.push_back(position);
        slots.push_back(slot);
      }
      token_starts.push_back(static_cast<int>(positions.size()));
    }
    batch.tokens = token_starts.back();
    batch.max_length = std::ranges::max(spans, {}, &Span::length).length;
    batch.positions = upload(positions);
    batch.cache_slots = upload(slots);
    batch.token_starts = upload(token_starts);
    batch.page_starts = upload(page_starts);
    batch.pages = upload(pages);
    batch.prompt_pages = page_starts.back() - page_starts[batch.decoding];
    queries_ = random(positions.size() * heads.query * heads.key_width);
    cache.data = upload(stored);
    return {.batch = batch,
            .cache = cache,
            .heads = heads.query,
            .key_width = heads.key_width,
            .value_column = heads.value_column,
            .value_width = heads.value_width,
            .scale = 2 / std::sqrt(static_cast<float>(heads.key_width)),
            .queries = upload(cast_to<bf16>(queries_)),
            .y = unwritten<bf16>(positions.size() * heads.query * heads.value_width)};
  }

  // The reference is slow, so it judges one head of each token. All the others must be finite.
  template <class Expected>
  void expect_rows(const bf16* y, int heads, int width, int first_token, const Expected& expected_row) {
    const int64_t token_width = int64_t{heads} * width;
    const Vector all = read(y, tokens_.size() * token_width);
    EXPECT_TRUE(std::all_of(all.begin() + first_token * token_width, all.end(),
                            [](double value) { return std::isfinite(value); }));
    const int each = std::clamp(200 / static_cast<int>(tokens_.size()), 1, heads);
    Vector actual;
    Vector expected;
    for (int token = first_token; token < std::ssize(tokens_); ++token) {
      for (int i = 0, first = random_int(0, heads - 1); i < each; ++i) {
        const int head = (first + i) % heads;
        const Vector row = slice(all, (int64_t{token} * heads + head) * width, width);
        const Vector wanted = expected_row(token, head);
        ASSERT_LT(reference::relative_error(row, wanted), 0.02) << "token " << token << ", head " << head;
        append(actual, row);
        append(expected, wanted);
      }
    }
    EXPECT_LT(reference::relative_error(actual, expected), 0.005);
  }

  void check(AttentionOp op, const Vector& sinks = {}) {
    SCOPED_TRACE(fmt::format("{} heads of {}, {} sequences, window {}", op.heads, op.key_width,
                             op.batch.sequences, op.window));
    op.y = unwritten<bf16>(tokens_.size() * op.heads * op.value_width);
    run(op);
    expect_rows(op.y, op.heads, op.value_width, 0, [&](int token, int head) {
      const auto [sequence, position] = tokens_[token];
      std::vector<Vector> keys;
      std::vector<Vector> values;
      for (int key = op.window > 0 ? std::max(position + 1 - op.window, 0) : 0; key <= position; ++key) {
        const Vector& entry = entries_[sequence * op.cache.heads + head / op.group()][key];
        keys.push_back(slice(entry, 0, op.key_width));
        values.push_back(slice(entry, op.value_column, op.value_width));
      }
      return reference::attend(
          slice(queries_, (int64_t{token} * op.heads + head) * op.key_width, op.key_width), keys, values,
          op.scale, sinks.empty() ? -INFINITY : sinks[head]);
    });
  }

  // As a model of this shape would ask for it, with random projections.
  RopeOp rope_for(const Heads& heads, const AttentionOp& op) {
    const auto part = [&](int count, int width, bool normed, bool rotate, int column) {
      const int64_t stride = int64_t{count} * width;
      const bf16* x = upload(cast_to<bf16>(random(op.batch.tokens * stride)));
      return RopeOp::Part{x,      stride, width,
                          count,  width,  normed ? upload(cast_to<float>(random(width))) : nullptr,
                          rotate, column};
    };
    const bool latent = heads.latent();
    const int column = latent ? heads.value_width : 0;
    const int width = heads.key_width - column;
    return {.batch = op.batch,
            .rope = {upload(cast_to<float>(random(width / 2))), width, latent},
            .query = part(heads.query, width, !latent, true, column),
            .key = part(heads.kv, width, !latent, true, column),
            .value = part(heads.kv, heads.value_width, latent, false, heads.value_column),
            .eps = 1e-6F,
            .queries = const_cast<bf16*>(op.queries),
            .query_width = heads.key_width,
            .cache = op.cache};
  }

  std::vector<std::vector<Vector>> entries_;  // for each sequence and KV head, by position
  std::vector<Token> tokens_;
  Vector queries_;
};

TEST_P(Attention, MatchesTheReferenceOnPromptsAndChunks) {
  for (const Heads& heads : kShapes)
    check(prepare(heads, {{90, 1}, {7, 1}, {70, 70}, {1, 1}, {200, 9}, {64, 1}, {129, 2}}));
}

TEST_P(Attention, MatchesTheReferenceOnMoreTilesThanAGpuHolds) {
  for (const Heads& heads : {kNarrow, kGrouped, kWide}) {
    check(prepare(heads, {{700, 700}, {1100, 130}}));
    check(prepare(heads, std::vector<Span>(150, {9, 3})));
  }
}

TEST_P(Attention, MatchesTheReferenceWhenDecoding) {
  for (const Heads& heads : kShapes) {
    check(prepare(heads, {{1, 1}}));
    AttentionOp op = prepare(heads, {{2200, 1}, {65, 1}, {3, 1}});
    check(op);
    op.batch.has_long_context = true;
    check(op);
  }
}

// The batch's size decides how the keys are split.
TEST_P(Attention, MatchesTheReferenceWhenDecodingMany) {
  for (const Heads& heads : {kNarrow, kGrouped, kLatent, Heads{16, 2, 128, 128, 128, DType::u8}}) {
    for (const int sequences : {16, 40, 300}) {
      std::vector<Span> spans(sequences, {5, 1});
      spans[7].length = 1300;
      AttentionOp op = prepare(heads, spans);
      check(op);
      op.batch.has_long_context = op.batch.skewed = true;
      check(op);
    }
  }
}

TEST_P(Attention, HonoursWindowsAndSinks) {
  for (const int window : {0, 1, 50, 128, 300}) {
    const Vector sinks = window == 50 ? Vector{} : random(kNarrow.query, 3);
    for (const int tokens : {1, 350}) {
      AttentionOp op = prepare(kNarrow, {{600, tokens}, {30, 1}});
      op.window = window;
      op.sinks = sinks.empty() ? nullptr : upload(cast_to<float>(sinks));
      check(op, sinks);
    }
  }
}

// Laguna's groups of 6 and 9 heads leave rows of a tile over, and 9 take two of a decoding cluster's tiles.
TEST_P(Attention, HonoursWindowsWithUnevenGroupsAndWideHeads) {
  for (const Heads& heads : {Heads{12, 2, 128, 128, 128}, kGrouped, Heads{18, 2, 128, 128, 128}, kWide,
                             Heads{18, 2, 64, 64, 64, DType::u8}}) {
    for (const std::vector<Span>& spans : {std::vector<Span>{{900, 1}}, {{513, 1}, {30, 1}, {700, 250}}}) {
      AttentionOp op = prepare(heads, spans);
      op.window = 512;
      check(op);
    }
  }
}

TEST_P(Attention, DecodesToThePromptsBitsWhenBatchInvariant) {
  constexpr int kLength = 1200;
  constexpr int kTokens = 200;
  for (const Heads& heads : kShapes) {
    for (const int window : {0, 700}) {
      if (window > 0 && heads.latent()) continue;
      AttentionOp op = prepare(heads, {{window > 0 ? kLength : kTokens, kTokens}});
      op.batch_invariant = true;
      op.window = window;
      op.sinks = window > 0 ? upload(cast_to<float>(random(heads.query))) : nullptr;
      run(op);
      const int64_t width = int64_t{heads.query} * heads.value_width;
      // A few sequences spread their keys over the GPU, and many do not.
      for (const auto& [first, count] : {std::pair{0, 1}, {63, 2}, {199, 1}, {100, 60}, {0, kTokens}}) {
        std::vector<int> token_starts(count + 1);
        std::iota(token_starts.begin(), token_starts.end(), 0);
        AttentionOp each = op;
        each.batch.tokens = each.batch.sequences = each.batch.decoding = count;
        each.batch.positions += first;
        each.batch.token_starts = upload(token_starts);
        each.batch.page_starts = upload(std::vector<int>(count));
        each.queries += int64_t{first} * heads.query * heads.key_width;
        each.y = unwritten<bf16>(count * width);
        run(each);
        EXPECT_TRUE(read(each.y, count * width) == read(op.y + first * width, count * width))
            << heads.query << " heads of " << heads.key_width << ", window " << window << ", " << count
            << " from token " << first;
      }
    }
  }
}

TEST_P(Attention, GivesTheSameBitsWithRopeFoldedIn) {
  const std::vector<Span> batches[] = {{{1, 1}},
                                       {{1025, 1}},
                                       {{1600, 1}, {16, 1}},
                                       {{64, 1}, {65, 1}, {300, 1}},
                                       std::vector<Span>(280, {3, 1})};
  for (const Heads& heads : kShapes) {
    for (const std::vector<Span>& spans : batches) {
      SCOPED_TRACE(fmt::format("{} heads of {}, {} sequences", heads.query, heads.key_width, spans.size()));
      AttentionOp op = prepare(heads, spans);
      op.batch.has_long_context = spans.size() == 2;
      const RopeOp rope = rope_for(heads, op);
      const auto results = [&] {
        Vector all = read(op.y, spans.size() * heads.query * heads.value_width);
        for (const int slot : download(op.batch.cache_slots, spans.size())) {
          append(all, read(op.cache.bytes(slot, heads.kv - 1), op.cache.row_bytes()));
          if (op.cache.is_fp8()) append(all, read(op.cache.scales(slot, heads.kv - 1), 2));
        }
        return all;
      };
      run_together({rope, op});
      const Vector folded = results();
      run(rope);
      run(op);
      EXPECT_TRUE(folded == results()) << reference::relative_error(folded, results());
    }
  }
}

// Hopper's thread blocks share the keys of a prompt that is said to be long.
TEST_P(Attention, GivesALonePromptTheSameBitsIfItCountsAsLong) {
  const std::vector<Span> batches[] = {{{2, 2}}, {{9, 1}, {400, 333}}, {{270, 150}}, {{1200, 1200}}};
  for (const Heads& heads : {kGrouped, Heads{3, 3, 128, 128, 128}, Heads{9, 1, 128, 128, 128}}) {
    for (const std::vector<Span>& spans : batches) {
      SCOPED_TRACE(fmt::format("{} heads, {} tokens", heads.query, spans.back().tokens));
      AttentionOp op = prepare(heads, spans);
      const size_t count = size_t{1} * op.batch.tokens * heads.query * heads.value_width;
      run(op);
      const Vector usual = read(op.y, count);
      op.batch.prompt_pairs = int64_t{1} << 40;
      op.y = unwritten<bf16>(count);
      run(op);
      EXPECT_TRUE(read(op.y, count) == usual);
    }
  }
}

TEST_P(Attention, GivesAnFp8ProjectionTheSameBitsTogetherAsApart) {
  constexpr int kRows = 48;
  const std::vector<Span> batches[] = {{{17, 17}}, {{40, 1}, {9, 1}, {150, 70}, {33, 33}}, {{40, 1}, {5, 5}}};
  for (const Heads& heads :
       {kNarrow, kGrouped, kWide, Heads{9, 1, 128, 128, 128}, Heads{4, 2, 128, 128, 128, DType::u8}}) {
    const Weights weights =
        random_weights({.format = Format::fp8, .rows = kRows, .cols = heads.query * heads.value_width})
            .weights;
    for (const std::vector<Span>& spans : batches) {
      SCOPED_TRACE(fmt::format("{} heads of {}, {} sequences", heads.query, heads.key_width, spans.size()));
      const AttentionOp op = prepare(heads, spans);
      const size_t count = size_t{1} * op.batch.tokens * kRows;
      bf16* together = unwritten<bf16>(count);
      bf16* apart = unwritten<bf16>(count);
      run_together({op, product(weights, op.batch.tokens, op.y, together)});
      run(op);
      run(product(weights, op.batch.tokens, op.y, apart));
      EXPECT_TRUE(read(together, count) == read(apart, count));
    }
  }
}

// Between them, the batches take clusters of every size, and both widths of the merge's kernel.
TEST_P(Attention, DecodesThroughAGateAndAnFp8ProjectionToTheSameBitsTogetherAsApart) {
  constexpr int kRows = 48;
  for (const Heads& heads :
       {kNarrow, kGrouped, kWide, Heads{9, 1, 128, 128, 128}, Heads{4, 2, 128, 128, 128, DType::u8}}) {
    const int width = heads.query * heads.value_width;
    const Weights weights = random_weights({.format = Format::fp8, .rows = kRows, .cols = width}).weights;
    for (const int tokens : {1, 3, 12, 40, 130}) {
      AttentionOp op = prepare(heads, std::vector<Span>(tokens, {tokens < 12 ? 300 : 35, 1}));
      const RopeOp rope = rope_for(heads, op);
      const GateOp by_element{
          .tokens = tokens,
          .heads = heads.query,
          .width = heads.value_width,
          .y = op.y,
          .gate = {upload(cast_to<bf16>(random(size_t{1} * tokens * width))), width, heads.value_width}};
      GateOp by_head = by_element;
      by_head.one_for_each_head = true;
      by_head.function = GateOp::Function::softplus;
      for (int variant = 0; variant < 6; ++variant) {
        SCOPED_TRACE(fmt::format("{} heads of {}, {} tokens, variant {}", heads.query, heads.key_width,
                                 tokens, variant));
        op.batch_invariant = variant >= 3;
        std::vector<Op> ops = {rope, op};
        if (variant % 3 > 0) ops.emplace_back(variant % 3 == 1 ? by_element : by_head);
        const size_t count = size_t{1} * tokens * kRows;
        bf16* y = unwritten<bf16>(count);
        ops.emplace_back(product(weights, tokens, op.y, y));
        run_together(ops);
        const Vector together = read(y, count);
        for (const Op& each : ops) run(each);
        EXPECT_TRUE(together == read(y, count)) << reference::relative_error(together, read(y, count));
      }
    }
  }
}

TEST_P(Attention, RoundsRotatedEntriesToFp8AsTheHostDoes) {
  for (const Heads& heads : kShapes) {
    if (heads.dtype != DType::u8) continue;
    const AttentionOp op = prepare(heads, {{70, 1}, {130, 67}});
    RopeOp rope = rope_for(heads, op);
    run(rope);
    rope.cache.dtype = DType::bf16;
    rope.cache.data = unwritten<bf16>(size_t{1} * op.cache.pages * heads.kv * kPageTokens * op.cache.width);
    run(rope);
    for (const int slot : download(op.batch.cache_slots, op.batch.tokens)) {
      const int head = random_int(0, heads.kv - 1);
      std::vector<uint8_t> expected(op.cache.width);
      std::vector<bf16> scales(2);
      encode_entry(SoloTeam{}, download(rope.cache.entry(slot, head), op.cache.width).data(),
                   {expected.data(), scales.data(), op.cache.width, op.cache.split});
      ASSERT_EQ(download(op.cache.bytes(slot, head), expected.size()), expected);
      ASSERT_EQ(read(op.cache.scales(slot, head), 2),
                (Vector{static_cast<float>(scales[0]), static_cast<float>(scales[1])}));
    }
  }
}

TEST_P(Attention, ProjectsLatentValues) {
  constexpr int64_t kWidth = 128;
  const int64_t heads = kLatent.query;
  const int64_t rank = kLatent.value_width;
  const TestWeights up = random_weights({Format::bf16, kLatent.query, 1, kWidth, kLatent.value_width});
  // The longest has more splits than the fused merge loads at once.
  const std::vector<Span> batches[] = {
      {{1, 1}}, {{1600, 1}}, {{12000, 1}}, {{40, 1}, {700, 1}}, std::vector<Span>(9, {50, 1})};
  for (const std::vector<Span>& spans : batches) {
    AttentionOp op = prepare(kLatent, spans);
    op.batch.has_long_context = spans.size() == 1;
    const RopeOp rope = rope_for(kLatent, op);
    bf16* y = unwritten<bf16>(spans.size() * heads * kWidth);
    const LinearOp projection{.weights = up.weights,
                              .tokens = op.batch.tokens,
                              .x = op.y,
                              .x_stride = heads * rank,
                              .y = y,
                              .y_stride = heads * kWidth,
                              .x_step = kLatent.value_width,
                              .y_step = kWidth};
    run_together({rope, op, projection});
    run(rope);
    run(op);
    expect_rows(y, kLatent.query, kWidth, 0, [&](int token, int head) {
      return reference::linear(up.decoded[head], {}, read(op.y + (token * heads + head) * rank, rank));
    });
  }
}

TEST_P(Attention, ExpandsLatentsByGroupsOfHeads) {
  constexpr int kRank = 96;
  constexpr int kRotary = 64;
  constexpr int kWidth = 128;
  constexpr Heads kHeads{5, 1, kRank + kRotary, 0, kRank};
  constexpr int64_t kQueryStride = kHeads.query * (kWidth + kRotary) + 24;
  AttentionOp op = prepare(kHeads, {{40, 1}, {300, 300}, {1, 1}, {200, 9}});
  op.scale = 0.1F;
  if (backend().name() == "cuda") GTEST_SKIP() << backend().why_not(ExpandedAttentionOp{});
  const TestWeights up = random_weights({Format::bf16, 1, 1, kHeads.query * 2 * kWidth, kRank});
  const Vector queries = random(op.batch.tokens * kQueryStride);
  std::vector<std::vector<Vector>> expanded(entries_.size());
  for (size_t s = 0; s < entries_.size(); ++s) {
    for (const Vector& entry : entries_[s]) {
      const auto rounded = cast_to<bf16>(reference::linear(up.decoded[0], {}, slice(entry, 0, kRank)));
      Vector& row = expanded[s].emplace_back();
      for (const bf16 value : rounded) row.push_back(static_cast<float>(value));
    }
  }

  for (const size_t heads_at_once : {2, 5}) {
    const size_t head_bytes = sizeof(bf16) * 2 * kWidth * kPageTokens * op.batch.prompt_pages;
    const Expansion expansion(backend(), {.absorbed = op, .key_width = kWidth, .value_width = kWidth},
                              up.weights, 4096, heads_at_once * head_bytes);
    bf16* y = unwritten<bf16>(tokens_.size() * kHeads.query * kWidth);
    Program program(allocate(expansion.scratch_bytes(op.batch.max_length)));
    expansion.emit(program, op, upload(cast_to<bf16>(queries)), kQueryStride, y);
    backend().run(program, nullptr);
    expect_rows(y, kHeads.query, kWidth, op.batch.decoding, [&](int64_t token, int64_t head) {
      const auto [sequence, position] = tokens_[token];
      Vector query = slice(queries, token * kQueryStride + head * (kWidth + kRotary), kWidth);
      append(query, slice(queries_, (token * kHeads.query + head) * kHeads.key_width + kRank, kRotary));
      std::vector<Vector> keys;
      std::vector<Vector> values;
      for (int key = 0; key <= position; ++key) {
        append(keys.emplace_back(slice(expanded[sequence][key], 2 * head * kWidth, kWidth)),
               slice(entries_[sequence][key], kRank, kRotary));
        values.push_back(slice(expanded[sequence][key], (2 * head + 1) * kWidth, kWidth));
      }
      return reference::attend(query, keys, values, op.scale, -INFINITY);
    });
  }
}

EX_ON_EVERY_BACKEND(Attention);

class CpuAttention : public Attention {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CpuAttention, IsRightWithEveryInstructionSetAndPassesOnANan) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    const int width = random_int(65, 100);
    check(prepare({14, 2, width, width, width, DType::u8}, {{70, 1}, {37, 5}}));
    const AttentionOp op = prepare({14, 2, width, width, width}, {{70, 1}, {37, 5}});
    check(op);
    *op.cache.entry(op.batch.cache_slots[0], 0) = bf16(NAN);
    run(op);
    EXPECT_TRUE(std::isnan(read(op.y, 1)[0]));
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuAttention, ::testing::Values("cpu"), backend_name);

}  // namespace
}  // namespace expertly::testing
