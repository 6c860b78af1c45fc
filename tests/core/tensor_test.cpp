#include "expertly/tensor.h"

#include <gmock/gmock.h>

#include "expertly/error.h"

namespace expertly {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Tensor, NeedsAStrideForEachAxisOrNone) {
  Tensor tensor{.shape = {2, 3, 4}};
  EXPECT_EQ(tensor.stride(0), 12);
  EXPECT_THAT([&] { tensor.stride(3); }, ThrowsMessage<Error>(HasSubstr("no axis 3")));
  tensor.strides = {12};
  EXPECT_THAT([&] { tensor.contiguous(); }, ThrowsMessage<Error>(HasSubstr("the strides [12]")));
}

}  // namespace
}  // namespace expertly
