#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/team.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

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

std::vector<Span> mixed_step() { return {{1, 1}, {300, 1}, {130, 3, true}, {64, 1}, {200, 21}, {37, 37}}; }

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

TEST_P(Sparse, HeadsAreNormalizedRotatedAndStored) {
  struct Case {
    Norm norm;
    int heads, width, rotary;
    bool interleaved, rotates_last, backwards, in_place;
  };
  for (const auto& [norm, heads, width, rotary, interleaved, rotates_last, backwards, in_place] :
       {Case{Norm::layer, 1, 128, 64, false, false, false, false},
        Case{Norm::none, 5, 128, 64, true, false, false, true},
        Case{Norm::rms, 3, 512, 64, true, true, false, true},
        Case{Norm::none, 3, 512, 64, true, true, true, true},
        Case{Norm::none, 2, 256, 0, false, false, false, false},
        Case{Norm::layer, 3, 21, 6, false, true, false, true}}) {
    const Batch batch = lay_out(mixed_step());
    const int64_t stride = int64_t{heads} * width + 8;
    const Vector x = random(batch.tokens * stride);
    const size_t size = in_place ? x.size() : pages_.size() * kPageTokens * stride;
    bf16* uploaded = upload(cast_to<bf16>(x));
    HeadsOp op{make_rule(norm, width, rotary, interleaved, rotates_last),
               batch.tokens,
               heads,
               width,
               batch.positions,
               uploaded,
               stride,
               in_place ? uploaded : unwritten<bf16>(size),
               stride,
               in_place ? nullptr : batch.cache_slots};
    op.rule.backwards = backwards;
    run(op);
    const Vector y = read(op.y, size);
    for (int64_t i = 0; i < int64_t{batch.tokens} * heads; ++i) {
      const auto [sequence, position] = tokens_[i / heads];
      const int64_t row = in_place ? i / heads : slot_of(sequence, position), column = i % heads * width;
      ASSERT_LT(
          reference::relative_error(slice(y, row * stride + column, width),
                                    ruled(op.rule, slice(x, i / heads * stride + column, width), position)),
          0.004)
          << "width " << width << ", head " << i;
    }
  }
}

TEST_P(Sparse, AFinishedBlockIsPooledAndNoOtherIsWritten) {
  struct Case {
    int width, block_bits;
    bool gated, overlaps;
  };
  const std::vector<Span> spans = {{128, 1}, {129, 1}, {258, 4, true}, {300, 100}, {9, 9}};
  for (const auto& [width, block_bits, gated, overlaps] :
       {Case{128, 2, false, false}, Case{128, 4, true, false}, Case{512, 2, true, true},
        Case{40, 7, true, false}}) {
    const int block = 1 << block_bits, values = width * (overlaps ? 2 : 1);
    const Blocks inputs = fill(spans, values * (gated ? 2 : 1), 0);
    const Batch batch = lay_out(spans);
    const size_t size = pages_.size() * max(kPageTokens / block, 1) * width;
    const Vector bias = random(size_t{1} * block * values);
    const PoolOp op{inputs.cache,
                    {batch, unwritten<bf16>(size), width, block_bits},
                    gated ? upload(cast_to<float>(bias)) : nullptr,
                    overlaps,
                    make_rule(Norm::rms, width, 16, gated, gated)};
    run(op);
    const Vector stored = read(op.blocks.entry(0), size);
    int64_t written = 0;
    for (const auto [sequence, position] : tokens_) {
      if ((position + 1) % block != 0) continue;
      const int start = position + 1 - block;
      std::vector<Vector> parts, gates;
      for (int i = overlaps ? max(start - block, 0) : start; i <= position; ++i) {
        const int column = overlaps && i >= start ? width : 0;
        parts.push_back(slice(inputs.entries[sequence][i], column, width));
        Vector& gate = gates.emplace_back(width);
        for (int c = 0; gated && c < width; ++c)
          gate[c] = inputs.entries[sequence][i][values + column + c] + bias[i % block * values + column + c];
      }
      ASSERT_LT(
          reference::relative_error(slice(stored, row_of(sequence, start / block, block) * width, width),
                                    ruled(op.rule, reference::pool(parts, gates), start)),
          0.006)
          << "blocks of " << block << ", position " << position;
      written += width;
    }
    EXPECT_GT(written, 0);
    EXPECT_EQ(std::ranges::count_if(stored, [](double value) { return !std::isnan(value); }), written);
  }
}

// The cache gets what rounding the BF16 results gives, and no other byte changes.
TEST_P(Sparse, HeadsAreRoundedIntoAnFp8Cache) {
  constexpr int kWidth = 512, kSplit = 448;
  const Batch batch = lay_out(mixed_step());
  bf16* x = upload(cast_to<bf16>(random(size_t{kWidth} * batch.tokens)));
  std::vector<uint8_t> expected(fp8_bytes(kWidth, 1), 0xFF);
  HeadsOp op{make_rule(Norm::rms, kWidth, 64, true, true),
             batch.tokens,
             1,
             kWidth,
             batch.positions,
             x,
             kWidth,
             x,
             kWidth};
  op.cache = {unwritten<uint8_t>(expected.size()), 1, kWidth, starts_.back(), DType::u8, kSplit};
  op.cache_slots = batch.cache_slots;
  run(op);
  KvCache on_host = op.cache;
  on_host.data = expected.data();
  for (const auto [sequence, position] : tokens_) {
    encode_entry(SoloTeam{}, download(x, kWidth).data(), on_host.fp8_entry(slot_of(sequence, position), 0));
    x += kWidth;
  }
  EXPECT_EQ(download(op.cache.bytes(0, 0), expected.size()), expected);
}

TEST_P(Sparse, AFinishedBlockIsRoundedIntoAnFp8Cache) {
  const std::vector<Span> spans = {{128, 1}, {129, 1}, {258, 4, true}, {300, 100}, {9, 9}};
  for (const auto& [width, block_bits] : {std::pair{512, 2}, {512, 7}, {40, 6}}) {
    const int block = 1 << block_bits;
    const Blocks inputs = fill(spans, width, 0);
    const Batch batch = lay_out(spans);
    const PoolOp exact{
        inputs.cache,
        {batch, unwritten<bf16>(pages_.size() * entries_in_page(block) * width), width, block_bits},
        nullptr,
        false,
        make_rule(Norm::rms, width, 16, true, true)};
    std::vector<uint8_t> expected(fp8_bytes(width, block), 0xFF);
    auto* codes = unwritten<uint8_t>(expected.size());
    PoolOp op = exact;
    op.blocks = {batch, codes, width, block_bits, DType::u8, width - 16};
    op.staged = unwritten<bf16>(tokens_.size() * width);
    run(exact);
    run(op);
    op.blocks.data = expected.data();
    for (const auto [sequence, position] : tokens_) {
      if ((position + 1) % block != 0) continue;
      const auto row = static_cast<int>(row_of(sequence, position / block, block));
      encode_entry(SoloTeam{}, download(exact.blocks.entry(row), width).data(), op.blocks.fp8_entry(row));
    }
    EXPECT_EQ(download(codes, expected.size()), expected) << "blocks of " << block;
  }
}

TEST_P(Sparse, TheBestBlocksAreChosenAndTiesGoToTheEarlier) {
  check_selection(mixed_step(), 64, 128, 0, 33, true);
  check_selection(mixed_step(), 32, 128, 2, 8, true);
  check_selection(mixed_step(), 4, 128, 2, 1, false);
  check_selection(mixed_step(), 4, 256, 4, 5, false);
  check_selection(mixed_step(), 11, 40, 0, 150, true);
  check_selection(mixed_step(), 1, 8, 0, 20, true);  // nearly every score ties
  check_selection(mixed_step(), 2, 16, 0, 300, true);
}

TEST_P(Sparse, LongSequencesAreChosenFromInRounds) {
  check_selection({{40'000, 1}, {2049, 1}, {2048, 1}, {9000, 7}}, 3, 16, 0, 2048, true, 200'000);
}

// On Hopper, several thread blocks share each of these tokens' scores, unless there are many tokens. A GPU
// thins them by tiles if the budget is under a 32nd of them.
TEST_P(Sparse, ALongDecodingSequenceIsChosenFromExactly) {
  for (const int others : {1, 70}) {
    const std::vector<Span> spans = {{33'333, 1}, {7001, 3, true}, {515, 1}, {90, others, true}};
    check_selection(spans, kGradedHeads, 16, 0, 512, true);
    check_selection(spans, kGradedHeads, 16, 0, 7000, true);
    check_selection(spans, 1, 8, 0, 3000, true);  // the ties that are chosen span several thread blocks
    check_selection(spans, 1, 8, 0, 200, true);   // and tiles tie too
    check_selection(spans, kGradedHeads, 16, 0, 4000, true);  // so many that a sample may mislead
    check_selection(spans, 40, 24, 2, 30, true);
    check_selection(spans, 2, 136, 4, 1, false);
  }
}

// The best tiles then have more good scores than a GPU's shortlist has room for.
TEST_P(Sparse, NeighboursThatScoreAlikeAreChosenFromExactly) {
  key_repeats_ = 21;
  for (const int others : {1, 70}) {
    for (const int budget : {300, 1000, 2048})
      check_selection({{70'001, 1}, {20'001, 2, true}, {90, others, true}}, kGradedHeads, 16, 0, budget,
                      true);
  }
}

// Keys differ so little that the scores' roundings decide the choice.
TEST_P(Sparse, APromptAndDecodingChooseAlike) {
  constexpr int kHeads = 64, kWidth = 128, kBudget = 300, kTokens = 3;
  const Vector common = random(kWidth);
  const Blocks keys = fill({{7000, kTokens}}, kWidth, 0, [&](int count) {
    Vector key = common;
    for (double& value : std::span(key).first(count / 2)) value = random_int(-9, 9) * 0x1p-22;
    return key;
  });
  SelectOp op{keys.cache,
              kHeads,
              kBudget,
              upload(cast_to<bf16>(random(size_t{kTokens} * kHeads * kWidth))),
              int64_t{kHeads} * kWidth,
              upload(cast_to<bf16>(random(size_t{kTokens} * kHeads))),
              kHeads};
  const auto choice = [&] {
    op.chosen = unwritten<int>(size_t{kTokens} * kBudget);
    run(op);
    return download(op.chosen, size_t{kTokens} * kBudget);
  };
  const std::vector<int> as_prompt = choice();
  op.keys.batch = lay_out({{7000, kTokens, true}});
  op.keys.batch.pages = keys.cache.batch.pages;
  EXPECT_EQ(choice(), as_prompt);
}

TEST_P(Sparse, AttentionSeesTheListedKeysAlone) {
  for (const AttentionShape& shape :
       std::initializer_list<AttentionShape>{{128, 1, 576, 0, 512, 0, 200},
                                             {8, 1, 576, 0, 512, 0, 70},
                                             {40, 1, 512, 0, 512, 2, 17},
                                             {20, 1, 48, 0, 32, 0, 9},
                                             {24, 2, 256, 256, 256, 2, 20},
                                             {4, 2, 64, 64, 64, 4, 2},
                                             {64, 1, 512, 0, 512, 2, 30, 128},
                                             {8, 1, 512, 0, 512, 7, 0, 128},
                                             {4, 1, 128, 0, 128, 0, 0, 12},
                                             {64, 1, 576, 0, 512, 0, 200, 0, DType::u8},
                                             {5, 1, 512, 0, 512, 2, 17, 0, DType::u8},
                                             {24, 2, 256, 256, 256, 2, 20, 0, DType::u8}}) {
    check_attention(shape, mixed_step());
    check_attention(shape, {{290, 1}, {3, 1}});  // so few that a GPU splits their keys
  }
}

TEST_P(Sparse, AttentionSeesPooledFp8Entries) {
  for (const AttentionShape& shape :
       std::initializer_list<AttentionShape>{{64, 1, 512, 0, 512, 2, 30, 128, DType::u8},
                                             {40, 1, 512, 0, 512, 7, 0, 128, DType::u8},
                                             {4, 1, 128, 0, 128, 2, 9, 12, DType::u8}}) {
    check_attention(shape, mixed_step());
    check_attention(shape, {{290, 1}, {3, 1}});
  }
}

// Hopper merges up to 5 splits in a cluster, and more in a kernel. Shorter lists leave some splits empty.
TEST_P(Sparse, AnyNumberOfSplitsIsMerged) {
  for (const int budget : {130, 200, 256, 320, 512, 1300})
    check_attention({40, 1, 512, 0, 512, 0, budget}, {{1400, 1}, {200, 1}, {1, 1}});
  // So many tokens that a split has several tiles, with heads that leave the last splits none to merge. On
  // 132 SMs, the first three make clusters of 5, 4 and 3, and the last has too many for clusters.
  for (const int tokens : {19, 26, 32, 40})
    check_attention({17, 1, 576, 0, 512, 0, 640}, {{700, tokens, true}, {330, 1}, {70, 1}});
}

// On Hopper, attention then starts before the choice is made, but must not before its queries are.
TEST_P(Sparse, AttentionDirectlyAfterTheChoiceHasTheSameBits) {
  constexpr int kHeads = 64, kWidth = 512, kIndexWidth = 16;
  for (const auto& [length, budget] : {std::pair{4000, 512}, {1000, 512}, {7000, 32}, {7000, 800}}) {
    const std::vector<Span> spans = {{length, 1}, {130, 2, true}, {1, 1}};
    const Batch indexed = lay_out(spans);
    const size_t tokens = indexed.tokens, size = tokens * kHeads * kWidth;
    const auto drawn = [&](size_t count) { return upload(cast_to<bf16>(random(count))); };
    const BlockCache keys{indexed, drawn(pages_.size() * entries_in_page(4) * kIndexWidth), kIndexWidth, 2};
    const bf16 *x = drawn(size), *index_queries = drawn(tokens * kHeads * kIndexWidth);
    SparseAttentionOp op = prepare({kHeads, 1, kWidth, 0, kWidth, 2, budget, 128}, spans);
    const auto result = [&](bool together) {
      const HeadsOp queries{{Norm::rms},     indexed.tokens,        kHeads,
                            kWidth,          indexed.positions,     x,
                            kHeads * kWidth, unwritten<bf16>(size), kHeads * kWidth};
      const SelectOp choice{keys,
                            kHeads,
                            budget,
                            index_queries,
                            kHeads * kIndexWidth,
                            nullptr,
                            0,
                            unwritten<int>(tokens * budget)};
      op.attention.queries = queries.y;
      op.attention.y = unwritten<bf16>(size);
      op.selection.chosen = choice.chosen;
      const std::vector<Op> ops{queries, choice, op};
      if (together) {
        run_together(ops);
      } else {
        for (const Op& each : ops) run(each);
      }
      return read(op.attention.y, size);
    };
    EXPECT_EQ(result(true), result(false)) << "a budget of " << budget << " among " << length;
  }
}

TEST_P(Sparse, ATokensBitsDoNotDependOnItsStep) {
  for (const int heads : {8, 64}) {
    SparseAttentionOp op = prepare({heads, 1, 576, 0, 512, 0, 1100}, {{1200, 1}, {1500, 20}});
    op.attention.batch_invariant = true;
    const int64_t width = int64_t{heads} * 512;
    run(op);
    const Vector together = read(op.attention.y, 21 * width);
    for (const int token : {0, 20}) {
      SparseAttentionOp alone = op;
      alone.first_token = token;
      alone.tokens = 1;
      alone.attention.queries += int64_t{token} * heads * 576;
      alone.attention.y = unwritten<bf16>(width);
      run(alone);
      EXPECT_EQ(read(alone.attention.y, width), slice(together, token * width, width));
      EXPECT_LT(reference::relative_error(slice(together, token * width, 512), expected_row(op, token, 0)),
                0.01);
    }
  }
}

EX_ON_EVERY_BACKEND(Sparse);

}  // namespace
}  // namespace expertly::testing
