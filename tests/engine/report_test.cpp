#include "engine/report.h"

#include <gtest/gtest.h>

#include <limits>
#include <tuple>

#include "expertly/error.h"

namespace expertly {
namespace {

auto fields_of(const Report& report) {
  std::vector<std::tuple<int64_t, int64_t, int, float>> fields;
  fields.reserve(report.briefs.size());
  for (const auto& [request, version, token, logprob] : report.briefs)
    fields.emplace_back(request, version, token, logprob);
  return fields;
}

TEST(Report, PackingKeepsBriefsHoweverFarApart) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  Report report{};
  for (const int64_t step : {int64_t{0}, int64_t{1}, kLimit, kLimit + 1, kLimit + 2, kLimit << 20}) {
    for (const int64_t version : {0, 0, 7}) {
      report.briefs.push_back({5, version, Brief::kInFull, 0});
      report.briefs.push_back({5 + step, version, static_cast<int>(report.briefs.size()), -0.5F});
    }
  }
  const std::string bytes = report.pack();
  EXPECT_EQ(fields_of(Report::unpack(bytes)), fields_of(report));
  for (size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THROW(Report::unpack(bytes.substr(0, size)), Error);
}

TEST(Report, AnOrdinaryTokenTakesTwelveBytes) {
  Report report{.briefs = {{.request = int64_t{1} << 40, .weight_version = 3}}};
  const size_t before = report.pack().size();
  report.briefs.push_back({.request = report.briefs[0].request - 1000, .weight_version = 3});
  EXPECT_EQ(report.pack().size(), before + 12);
}

TEST(Report, AssigningLeavesNothingOfTheLastOne) {
  Report report{
      .events = {{.token = 1, .error = "old"}, {}}, .briefs = {{}, {}}, .runs = {{}}, .all_held = true};
  const Report next{.events = {{.token = 2}}, .briefs = {{.request = 4, .token = Brief::kInFull}}};
  report.assign(next.pack());
  EXPECT_EQ(fields_of(report), fields_of(next));
  ASSERT_EQ(report.events.size(), 1);
  EXPECT_EQ(report.events[0].token, 2);
  EXPECT_TRUE(report.events[0].error.empty() && report.runs.empty() && !report.all_held);
}

}  // namespace
}  // namespace expertly
