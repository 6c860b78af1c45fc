// Tests skip what needs a GPU where there is none. EXPERTLY_REQUIRE_GPU=1 makes that a failure instead, so
// that a broken driver cannot pass for a clean run.
#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

#include "core/runtime.h"

namespace expertly::testing {
namespace {

class RequireGpu : public ::testing::Environment {
 public:
  void SetUp() override {
    const char* required = std::getenv("EXPERTLY_REQUIRE_GPU");
    if (!required || std::string_view(required).empty() || std::string_view(required) == "0") return;
    ASSERT_EQ(why_no_gpu(0), "") << "EXPERTLY_REQUIRE_GPU is set";
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the tests have no main() of their own
[[maybe_unused]] const auto* const registered = ::testing::AddGlobalTestEnvironment(new RequireGpu);

}  // namespace
}  // namespace expertly::testing
