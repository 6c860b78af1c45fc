#include <algorithm>

#include "core/check.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

class Rotary : public BackendTest {
 protected:
  // Each token has four query heads, two keys that are normalised, and two values.
  void check(int width, int rotating, bool interleaved, float clip = Activation::kUnbounded) {
    SCOPED_TRACE(fmt::format("{} of {} rotate, interleaved: {}", rotating, width, interleaved));
    const std::vector<int> positions = {0, 5, 30000};
    const std::vector<int> slots = {70, 3, 127};
    Vector frequencies;
    for (int pair = 0; pair < rotating / 2; ++pair)
      frequencies.push_back(std::ldexp(1 + pair % 3, -pair / 3 * 2 - 1));
    const int64_t stride = int64_t{8} * width;
    const Vector norm = random(width);
    const Vector x = random(3 * stride);
    const bf16* fused = upload(cast_to<bf16>(x));
    const RopeOp op{
        .batch = {3, 3, upload(positions), upload(slots)},
        .rope = {upload(cast_to<float>(frequencies)), rotating, interleaved, 1.25},
        .query = {fused, stride, width, 4, width, nullptr, true, 0},
        .key = {fused + stride / 2, stride, width, 2, width, upload(cast_to<float>(norm)), true, 0},
        .value = {fused + stride / 4 * 3, stride, width, 2, width, nullptr, false, width},
        .eps = 0.1F,
        .clip = clip,
        .queries = unwritten<bf16>(3 * stride / 2),
        .query_width = width,
        .cache = {unwritten<bf16>(stride * kPageTokens), 2, 2 * width}};
    run(op);
    for (int64_t i = 0; i < int64_t{3} * 8; ++i) {
      const int64_t t = i / 8;
      const int64_t head = i % 8;
      Vector expected = slice(x, i * width, width);
      if (head / 2 == 2) expected = reference::rms_norm(expected, norm, 0.1);
      for (double& value : expected) value = std::clamp<double>(value, -clip, clip);
      if (head < 6) expected = reference::rotate(expected, frequencies, positions[t], interleaved, 1.25);
      const bf16* actual = head < 4 ? op.queries + (4 * t + head) * width
                                    : op.cache.entry(slots[t], static_cast<int>(head % 2)) + head / 6 * width;
      EXPECT_LT(reference::relative_error(read(actual, width), expected), 0.004)
          << "token " << t << ", head " << head;
    }
  }
};

TEST_P(Rotary, RotatesQueriesAndFillsTheCache) {
  for (const bool interleaved : {false, true}) {
    check(80, 12, interleaved);
    check(80, 32, interleaved);
    check(64, 64, interleaved, 1.5F);
    check(128, 128, interleaved);
    check(256, 64, interleaved);
  }
}

EX_ON_EVERY_BACKEND(Rotary);

}  // namespace
}  // namespace expertly::testing
