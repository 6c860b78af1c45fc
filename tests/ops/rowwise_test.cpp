#include <numeric>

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

TEST_P(Rowwise, FetchingCopiesEveryPieceAndNoMore) {
  constexpr size_t kRound = FetchBytes::kMaxTasks * FetchBytes::kTaskPieces;
  for (const size_t pieces : {size_t{1}, kRound, 2 * kRound + 300}) {
    std::vector<int> words(4 * pieces + 4);
    std::iota(words.begin(), words.end(), 1);
    int* to = upload(std::vector<int>(words.size()));
    run(FetchBytes{to, upload(words), sizeof(FetchBytes::Piece) * pieces});
    std::fill(words.end() - 4, words.end(), 0);
    EXPECT_TRUE(download(to, words.size()) == words) << pieces << " pieces";
  }
}

EX_ON_EVERY_BACKEND(Rowwise);

}  // namespace
}  // namespace expertly::testing
