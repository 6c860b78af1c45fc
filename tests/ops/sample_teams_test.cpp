// The sampler as a GPU runs it, with threads for lanes. Under ThreadSanitizer, a missing barrier shows.
#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <numeric>
#include <random>
#include <thread>

#include "core/team.h"
#include "ops/adjust.h"
#include "ops/sample.h"

namespace expertly {
namespace {

constexpr int kLanes = 2;
constexpr int kThreads = 6;
thread_local int thread_index = 0;

// Each run of kSize threads is one team.
template <int kSize>
struct ThreadTeam {
  struct Meeting {
    std::barrier<> barrier{kSize};
  };

  static int rank() { return thread_index % kSize; }
  static int size() { return kSize; }
  static void sync() {
    static Meeting meetings[kThreads / kSize];
    meetings[thread_index / kSize].barrier.arrive_and_wait();
  }

  template <class T>
  static T max(T value) {
    return reduce(value, expertly::max<T>);
  }
  template <class T>
  static T sum(T value) {
    return reduce(value, std::plus());
  }

  template <class T, class Combine>
  static T reduce(T value, Combine combine) {
    static T values[kThreads];
    values[thread_index] = value;
    sync();
    const T* own = values + thread_index - rank();
    value = std::accumulate(own + 1, own + kSize, *own, combine);
    sync();
    return value;
  }
};

template <class Crew, class Team, int kTeamLanes>
void sample_row(const SampleOp& op, int row, uint32_t* counts) {
  for (int part = 0; part < adjustment_parts(op); ++part) {
    adjust_logits(Crew{}, op, row, part, counts);
    Crew::sync();
  }
  for (int slice = Crew::rank() / kTeamLanes; slice < slices_of(op.vocab); slice += Crew::size() / kTeamLanes)
    survey_slice<Team, kTeamLanes>(op, row, slice);
  Crew::sync();
  RowSampler<Crew, Team, kTeamLanes>(op, row, counts).run();
  Crew::sync();
}

TEST(SampleTeams, ManyThreadsDrawWhatOneDoes) {
  constexpr int kRows = 24;
  constexpr int kVocab = 9001;
  std::mt19937 generator(1);
  std::vector<float> logits(kRows * kVocab), adjusted(logits.size());
  for (float& logit : logits) logit = std::normal_distribution<float>(0, 2)(generator);
  const std::vector<int> words = {0, 8500, std::bit_cast<int>(9.0F), 8229, ~8500, ~17};
  std::vector<int> history(kPageTokens), tokens(kRows);
  std::iota(history.begin(), history.end(), 8170);
  std::vector<SampleRule> rules;
  for (int row = 0; row < kRows; ++row) {
    rules.push_back({.temperature = 0.6F * (row % 4),
                     .top_p = row % 5 ? 0.4F : 1,
                     .top_k = row % 3 * 7,
                     .position = 60,
                     .seed = uint64_t(row),
                     .min_p = row % 7 ? 0 : 0.1F,
                     .place = row,
                     .report = {row > 5, row > 11, true, row % 4 > 0, 3}});
    if (row % 5 == 2) rules.back().adjustment = {-2, -2, 0.5, 20, 0, 1, 1, -1, 3, row > 11 ? 3 : 0};
  }
  std::vector<Slice> slices(2 * kRows * slices_of(kVocab));
  std::vector<uint32_t> counts(kAdjustmentTokens);
  struct Results {
    std::vector<SampleRule> rules;
    std::vector<Sample> samples = std::vector<Sample>(kRows);
    std::vector<std::vector<std::byte>> reports{};
  } alone{rules}, together{rules};
  for (Results* results : {&alone, &together}) {
    for (SampleRule& rule : results->rules)
      rule.report.results = results->reports.emplace_back(rule.report.bytes(kVocab)).data();
  }
  const auto op_for = [&](Results& results) {
    return SampleOp{kRows,         kVocab,
                    logits.data(), results.rules.data(),
                    slices.data(), results.samples.data(),
                    tokens.data(), adjusted.data(),
                    words.data(),  history.data()};
  };

  for (int row = 0; row < kRows; ++row) sample_row<SoloTeam, SoloTeam, 1>(op_for(alone), row, counts.data());
  std::vector<std::jthread> threads(kThreads);
  for (int index = 0; index < kThreads; ++index) {
    threads[index] = std::jthread([&, index] {
      thread_index = index;
      for (int row = 0; row < kRows; ++row)
        sample_row<ThreadTeam<kThreads>, ThreadTeam<kLanes>, kLanes>(op_for(together), row, counts.data());
    });
  }
  threads.clear();

  const auto expect_alike = [](Sample a, Sample b) {
    EXPECT_EQ(a.token, b.token);
    EXPECT_TRUE(a.logprob == b.logprob || std::abs(a.logprob - b.logprob) <= 1e-5)
        << a.logprob << " " << b.logprob;
  };
  for (int row = 0; row < kRows; ++row) {
    SCOPED_TRACE(row);
    const SampleReport& one = alone.rules[row].report;
    const SampleReport& many = together.rules[row].report;
    expect_alike(together.samples[row], alone.samples[row]);
    for (int i = 0; i < one.top_count; ++i) expect_alike(many.top_logprobs()[i], one.top_logprobs()[i]);
    EXPECT_EQ(*many.rank(), *one.rank());
    const int words_of_bitmap = one.with_candidates ? ceil_div(kVocab, 32) : 0;
    EXPECT_TRUE(std::equal(one.candidates(), one.candidates() + words_of_bitmap, many.candidates()));
  }
}

}  // namespace
}  // namespace expertly
