// The sampler as a GPU runs it, with threads for lanes. Under ThreadSanitizer, a missing barrier shows.
#include <gtest/gtest.h>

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
  RowSampler<Crew, Team, kTeamLanes>(op, row).run();
}

TEST(SampleTeams, ManyThreadsDrawWhatOneDoes) {
  constexpr int kRows = 24;
  constexpr int kVocab = 9001;
  std::mt19937 generator(1);
  std::vector<float> logits(kRows * kVocab), adjusted(logits.size());
  for (float& logit : logits) logit = std::normal_distribution<float>(0, 2)(generator);
  const std::vector<int> words = {0, 8500, std::bit_cast<int>(9.0F)};
  std::vector<int> history(kPageTokens), tokens(kRows);
  std::iota(history.begin(), history.end(), 8170);
  std::vector<SampleRule> rules;
  for (int row = 0; row < kRows; ++row) {
    rules.push_back({0.6F * (row % 4), row % 5 ? 0.4F : 1, row % 3 * 7, 60, uint64_t(row), row % 7 ? 0 : 0.1F,
                     -1, 3, row});
    if (row % 5 == 2) rules.back().adjustment = {-2, -2, 0.5, 20, 0, 1, 1};
  }
  std::vector<Slice> slices(2 * kRows * slices_of(kVocab));
  std::vector<uint32_t> counts(kAdjustmentTokens);
  std::vector<Sample> alone(kRows * (1 + SampleOp::kMaxLikeliest)), together(alone.size());
  const auto op_for = [&](std::vector<Sample>& results) {
    return SampleOp{kRows,           kVocab,         logits.data(),   rules.data(),
                    slices.data(),   results.data(), &results[kRows], tokens.data(),
                    adjusted.data(), words.data(),   history.data()};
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
  for (size_t i = 0; i < alone.size(); ++i) {
    EXPECT_EQ(together[i].token, alone[i].token) << i;
    EXPECT_NEAR(together[i].logprob, alone[i].logprob, 1e-5) << i;
  }
}

}  // namespace
}  // namespace expertly
