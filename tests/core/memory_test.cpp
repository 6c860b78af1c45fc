#include "core/memory.h"

#include <gmock/gmock.h>

#include <cstring>

#include "core/check.h"

namespace expertly {
namespace {

using ::testing::ElementsAre;

constexpr size_t kPart = Runtime::kMappingGranule;

TEST(Memory, IsFilledInGrowingPartsAsItIsMapped) {
  Memory memory({}, 7 * kPart);
  memory.release();
  std::vector<size_t> ends;
  memory.restore_in_parts(kPart, [&](size_t begin, size_t end) {
    std::memset(memory.data() + begin, 1, end - begin);
    ends.push_back(end / kPart);
  });
  EXPECT_THAT(ends, ElementsAre(1, 2, 4, 7));
  EXPECT_EQ(std::memchr(memory.data(), 0, memory.size()), nullptr);
}

TEST(Memory, StaysReleasedIfAPartFails) {
  Memory memory({}, 2 * kPart);
  memory.release();
  const auto fill = [](size_t begin, size_t) { EX_CHECK(begin == 0, "out of memory"); };
  EXPECT_THROW(memory.restore_in_parts(kPart, fill), Error);
  EXPECT_FALSE(memory.resident());
}

}  // namespace
}  // namespace expertly
