// What windows, states and drafts gain, under the simulated model.
#include "engine/simulated_engine.h"

namespace expertly::simulated {
namespace {

Model hybrid() { return {.windows = {0}, .has_state = true}; }

std::vector<int> windows(int histories, int sliding, int window) {
  std::vector<int> all(histories, 0);
  all.resize(histories + sliding, window);
  return all;
}

TEST(CacheLayout, EveryCacheHasAnArrayOfItsOwnInItsGroupAndLittleIsWasted) {
  for (int histories = 0; histories <= 20; ++histories) {
    for (int sliding = 1; sliding <= 40; ++sliding) {
      const Model model{windows(histories, sliding, 128)};
      const CacheLayout layout(model.caches());
      std::set<std::pair<int, int>> taken;
      for (size_t cache = 0; cache < model.windows.size(); ++cache) {
        const CacheLayout::Placement place = layout.places()[cache];
        ASSERT_TRUE(taken.emplace(place.group, place.array).second);
        ASSERT_EQ(layout.groups()[place.group].window, model.windows[cache]);
      }
      ASSERT_EQ(layout.groups()[0].window, 0);
      const CacheLayout::Pool& pool = layout.pools()[layout.main_pool()];
      const size_t depth = pool.arrays.size() - (histories > 0);  // without the token ids
      ASSERT_LE(8 * depth * pool.groups, 9 * model.windows.size());
    }
  }
  EXPECT_EQ(CacheLayout(Model{windows(12, 12, 128)}.caches()).groups().size(), 2);
  EXPECT_EQ(CacheLayout(Model{windows(10, 30, 512)}.caches()).groups().size(), 4);
}

TEST(CacheLayout, APoolOfWindowsBesideAHistoryIsSmallButServesAWholeStep) {
  const CacheLayout layout(
      std::vector<CacheSpec>{{.heads = 1, .width = 8, .tokens_per_entry = 4},
                             {.keep = CacheSpec::Keep::window, .window = 128, .heads = 1, .width = 8}});
  ASSERT_EQ(layout.pools().size(), 2);
  EXPECT_EQ(layout.pools()[1].arrays[0], 4 * layout.pools()[0].arrays[0]);
  const auto window_pages = [&](int pages, int context) {
    return layout.pages_of(1, {.step_tokens = 16384, .sequences = 64, .pages = pages, .context = context});
  };
  EXPECT_LT(window_pages(100'000, 1 << 20), 100'000 / 16);
  EXPECT_GT(window_pages(400, 1 << 14), (16384 + 128) / kPageTokens);
  EXPECT_EQ(window_pages(100, 6000), 100);
  EXPECT_EQ(window_pages(100'000, 256), 100'000);  // whose sequences are little more than a window
}

TEST(Cache, PagesThatWindowsFreeServeHistories) {
  const auto most_running = [](const Model& model) {
    Engine engine(256, 16, 80, model);
    for (int i = 0; i < 10; ++i) engine.submit(text(1250, i), {.max_tokens = 30});
    int most = 0;
    for (; engine.pipeline.busy(); engine.step()) most = std::max(most, engine.pipeline.stats().running);
    return most;
  };
  EXPECT_EQ(most_running({{0, 0}}), 3);
  EXPECT_EQ(most_running({{0, 64}}), 7);
}

TEST(Cache, ASequenceMayOutgrowACacheWhoseLayersAllSlide) {
  Engine engine(500, 4, 3, {{100, 100}});
  const Client& client = engine.submit(text(1000), {.max_tokens = 500, .return_experts = true});
  engine.finish();
  EXPECT_EQ(client.generated(), 500);
  EXPECT_EQ(engine.pipeline.stats().preemptions, 0);
}

TEST(Cache, AGroupReadsMostOfItsPromptOnceWithWindowsOrAState) {
  for (const Model& model : {hybrid(), Model{{0, 100}}, Model{{}, true}}) {
    Engine engine(4000, 16, 200, model);
    for (int i = 0; i < 16; ++i) engine.submit(text(6 * kPageTokens + 40, i / 8), {.max_tokens = 1});
    engine.finish();
    EXPECT_EQ(engine.device.tokens_read, 2 * 6 * kPageTokens + 16 * 40);
    EXPECT_LE(engine.pipeline.stats().steps, 2);
  }
}

TEST(Cache, AStateServesTheNextTurnWhetherOrNotItKeepsTheReply) {
  for (const int drafts : {0, 3}) {
    Engine engine(100, 4, 60, {{0}, true, drafts}, 3);
    const Client& first = engine.submit(text(258), {.max_tokens = 400});
    engine.finish();
    const Client& whole = engine.submit(first.tokens + text(5), {.max_tokens = 1});
    const Client& rewritten = engine.submit(text(254) + text(100, 1), {.max_tokens = 1});
    engine.finish();
    EXPECT_EQ(whole.cached_tokens, 10 * kPageTokens);
    EXPECT_EQ(rewritten.cached_tokens, 3 * kPageTokens);
  }
}

TEST(Cache, DecodingLeavesThePromptsSnapshotToItsGroup) {
  for (const int drafts : {0, 3}) {
    for (const auto& [sequences, snapshots] : {std::pair{1, 1}, {1, 2}, {4, 1}, {4, 8}}) {
      SCOPED_TRACE(::testing::PrintToString(std::tuple{drafts, sequences, snapshots}));
      Engine engine(100, sequences, 200, {{0}, true, drafts}, snapshots);
      engine.submit(text(300), {.max_tokens = 200});
      std::vector<const Client*> others;
      for (int i = 0; i < 11; ++i) others.push_back(&engine.submit(text(300), {.max_tokens = 200}));
      engine.finish();
      for (const Client* other : others) EXPECT_EQ(other->cached_tokens, 4 * kPageTokens);
    }
  }
}

TEST(Cache, EarlierRequestsLeaveAWaitingOneItsSnapshot) {
  Engine engine(1000, 1, 200, {{0}, true}, 2);
  engine.submit(text(100), {.max_tokens = 1});
  engine.submit(text(100, 1), {.max_tokens = 1});
  engine.finish();
  engine.submit(text(100, 2), {.max_tokens = 1});
  const Client& repeat = engine.submit(text(100), {.max_tokens = 1});
  engine.finish();
  EXPECT_EQ(repeat.cached_tokens, kPageTokens);
}

TEST(Cache, APrefixThatIsSeenTwiceGetsASnapshot) {
  Engine engine(1000, 4, 60, hybrid());
  std::vector<int> cached;
  for (int i = 1; i <= 3; ++i) {
    const Client& client = engine.submit(text(200) + text(300, i), {.max_tokens = 1});
    engine.finish();
    cached.push_back(client.cached_tokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 0, 3 * kPageTokens}));
}

TEST(Cache, OnlyRequestsWithOneSaltSharePages) {
  Engine engine(1000, 4, 60);
  std::vector<int> cached;
  for (const char* salt : {"", "a", "b", "a", ""}) {
    const Client& client = engine.submit(text(200), {.max_tokens = 1, .cache_salt = salt});
    engine.finish();
    cached.push_back(client.cached_tokens / kPageTokens);
  }
  EXPECT_EQ(cached, (std::vector{0, 0, 0, 3, 3}));
}

TEST(Drafts, AStepKeepsSomeWhileTheNextIsAlreadyLaunched) {
  Engine engine(100, 4, 30, {{0, 30}, true, 4});
  const Client& client = engine.submit(text(10), {.max_tokens = 300, .return_experts = true});
  engine.finish();
  const EngineStats stats = engine.pipeline.stats();
  EXPECT_EQ(client.generated(), 300);
  EXPECT_LT(stats.steps, 150);
  EXPECT_LT(stats.accepted_tokens, stats.drafted_tokens);
  EXPECT_EQ(engine.device.overlapped, stats.steps - 1);
}

}  // namespace
}  // namespace expertly::simulated
