#include "support/backend_test.h"

namespace expertly::testing {
namespace {

using Rowwise = BackendTest;

TEST_P(Rowwise, NormAddsToTheResidualStream) {
  for (const int64_t width : {8, 264, 7168, 16384}) {
    const Vector table = random(5 * width, 0.01);
    const Vector branch = random(2 * width, 0.1);
    const Vector weight = random(width);
    const std::vector<int> ids = {4, 1};
    bf16* y = unwritten<bf16>(2 * width);
    NormOp op{upload(cast_to<float>(weight)), 0.01F, 2,          static_cast<int>(width),
              upload(cast_to<bf16>(table)),   width, y,          width,
              unwritten<float>(2 * width),    12,    upload(ids)};
    run(op);
    op.x = op.y = upload(cast_to<bf16>(branch));
    op.x_scale = 0.25;
    op.token_ids = nullptr;
    run(op);
    for (int64_t t = 0; t < 2; ++t) {
      Vector stream = slice(table, ids[t] * width, width);
      for (double& value : stream) value *= 12;
      EXPECT_LT(
          reference::relative_error(read(y + t * width, width), reference::rms_norm(stream, weight, 0.01)),
          0.004);
      for (int i = 0; i < width; ++i) stream[i] += 0.25 * branch[t * width + i];
      EXPECT_LT(reference::relative_error(read(op.residual + t * width, width), stream), 1e-6);
      EXPECT_LT(
          reference::relative_error(read(op.y + t * width, width), reference::rms_norm(stream, weight, 0.01)),
          0.004);
    }
  }
}

TEST_P(Rowwise, RopeRotatesQueriesAndFillsTheCache) {
  constexpr int64_t kWidth = 80;
  const std::vector<int> positions = {0, 5, 30000};
  const std::vector<int> slots = {70, 3, 127};
  const Vector frequencies = {1, 0.25, 0.0625, 0x1p-6, 0x1p-9, 0x1p-12};
  const Vector norm = random(kWidth);
  const Vector x = random(kWidth * 3 * 8);
  const bf16* fused = upload(cast_to<bf16>(x));
  for (const bool interleaved : {false, true}) {
    const RopeOp op{
        .batch = {3, 3, upload(positions), upload(slots)},
        .rope = {upload(cast_to<float>(frequencies)), 12, interleaved, 1.25},
        .query = {fused, 8 * kWidth, kWidth, 4, kWidth, nullptr, true, 0},
        .key = {fused + 4 * kWidth, 8 * kWidth, kWidth, 2, kWidth, upload(cast_to<float>(norm)), true, 0},
        .value = {fused + 6 * kWidth, 8 * kWidth, kWidth, 2, kWidth, nullptr, false, kWidth},
        .eps = 0.1F,
        .queries = unwritten<bf16>(kWidth * 3 * 4),
        .query_width = kWidth,
        .cache = {unwritten<bf16>(kWidth * 2 * 2 * 2 * kPageTokens), 2, 2 * kWidth}};
    run(op);
    for (int64_t i = 0; i < int64_t{3} * 8; ++i) {
      const int64_t t = i / 8;
      const auto head = static_cast<int>(i % 8);
      Vector expected = slice(x, i * kWidth, kWidth);
      if (head / 2 == 2) expected = reference::rms_norm(expected, norm, 0.1);
      if (head < 6) expected = reference::rotate(expected, frequencies, positions[t], interleaved, 1.25);
      const bf16* actual = head < 4 ? op.queries + (4 * t + head) * kWidth
                                    : op.cache.entry(slots[t], head % 2) + head / 6 * kWidth;
      EXPECT_LT(reference::relative_error(read(actual, kWidth), expected), 0.004)
          << "token " << t << ", head " << head;
    }
  }
}

EX_ON_EVERY_BACKEND(Rowwise);

}  // namespace
}  // namespace expertly::testing
