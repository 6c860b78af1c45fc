#include "ops/sparse_test.h"

namespace expertly::testing {
namespace {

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

}  // namespace
}  // namespace expertly::testing
