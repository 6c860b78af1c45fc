// The scheduler, the cache and the pipeline together, under a simulated model.
#include <random>
#include <thread>

#include "engine/simulated_engine.h"

namespace expertly::simulated {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : generator_(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(generator_); }
  bool one_in(int count) { return between(1, count) == 1; }

  // Prompts often share a start, and often end with a page.
  void submit_to(Engine& engine) {
    const int room = std::min(engine.limits.context, 400);
    const int length = std::min(one_in(4) ? between(1, 3) * kPageTokens : between(1, 300), room - 1);
    const int shared = one_in(2) ? length : between(0, length);
    Tokens prompt = text(shared, between(0, 1)) + text(length - shared, between(0, 1000));
    if (one_in(15)) prompt.back() = kPoison;
    SamplingParams params{.max_tokens = between(1, std::min(room - length, 90)),
                          .return_experts = one_in(2),
                          .masked = one_in(6),
                          .prompt_logprobs_start = one_in(2) ? 0 : between(0, length + 1)};
    if (one_in(3)) params.stop_token_ids = {between(0, kPoison - 1)};
    if (one_in(4)) params.prompt_logprobs = 0;
    for (int copies = one_in(4) ? 3 : 1; copies > 0; --copies)
      engine.submit(prompt, params, length % 2 * params.max_tokens / 2);
  }

 private:
  std::mt19937_64 generator_;
};

void pause_and_meddle(Engine& engine, Dice& dice) {
  const auto mode = dice.one_in(6) ? Pause::abort : dice.one_in(2) ? Pause::retract : Pause::in_place;
  engine.pause(mode);
  EXPECT_TRUE(mode != Pause::abort || !engine.pipeline.busy());
  const bool sleeps = dice.one_in(4);
  if (sleeps) {
    engine.pipeline.quiesce("sleep", false);
    engine.device.lose_cache();
  }
  if (dice.one_in(2)) {
    engine.refit();
    for (auto& [id, client] : engine.clients) client.unknown_kv = mode == Pause::in_place && !sleeps;
  }
  dice.submit_to(engine);
  EXPECT_EQ(engine.step(), 0);
  engine.pipeline.resume();
}

// Any mix of histories, windows, a state and drafts.
Model random_model(Dice& dice) {
  Model model{.windows = {}, .has_state = dice.one_in(2), .drafts = dice.one_in(2) ? dice.between(1, 7) : 0};
  model.adapts = model.drafts > 2;
  const int windows[] = {0, 0, dice.between(1, 70), dice.one_in(2) ? 65 : 128};
  for (int layers = dice.between(!model.has_state, 4); layers > 0; --layers)
    model.windows.push_back(windows[dice.between(0, 3)]);
  return model;
}

TEST(Scheduler, AnyTrafficGetsTheRightAnswersAndReturnsEveryPage) {
  EngineStats plain, with_all;
  for (int seed = 0; seed < 240 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Model model = seed % 3 == 0   ? Model{}
                        : seed % 3 == 1 ? Model{{0, 40, 40}, true, 3}
                                        : random_model(dice);
    const int sequences = dice.one_in(4) ? 40 : dice.between(1, 8);
    const int step_tokens = sequences + dice.between(0, dice.one_in(3) ? 5 : 300);
    const int pages = dice.between(1, dice.one_in(2) ? 10 : 60);
    Engine engine(step_tokens, sequences, pages, model, dice.between(1, 12), std::launch::deferred,
                  seed % 4 == 0 ? 10 : 1024);
    for (int turn = 0; turn < 300; ++turn) {
      if (dice.one_in(10)) dice.submit_to(engine);
      if (dice.one_in(25)) engine.cancel(std::ssize(engine.clients) - dice.between(1, 6));
      if (dice.one_in(100)) engine.pipeline.flush_cache();
      if (dice.one_in(60)) pause_and_meddle(engine, dice);
      engine.step();
    }
    engine.finish();
    if (seed % 3 == 2) continue;
    const EngineStats stats = engine.pipeline.stats();
    EngineStats& all = seed % 3 == 0 ? plain : with_all;
    all.preemptions += stats.preemptions;
    all.cached_tokens += stats.cached_tokens;
    all.drafted_tokens += stats.drafted_tokens;
    all.accepted_tokens += stats.accepted_tokens;
  }
  for (const EngineStats& all : {plain, with_all}) {
    EXPECT_GT(all.preemptions, 30);
    EXPECT_GT(all.cached_tokens, 10000);
  }
  EXPECT_GT(with_all.accepted_tokens, 10000);
  EXPECT_GT(with_all.drafted_tokens - with_all.accepted_tokens, 10000);
}

TEST(Scheduler, ThreadsMaySubmitCancelAndFlushWhileAnotherSteps) {
  Engine engine(100, 12, 20, {{0, 40}, true, 2}, 8, std::launch::async);
  {
    const std::jthread stepper([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        if (engine.step() == 0) std::this_thread::yield();
      }
    });
    const auto act = [&](int seed) {
      Dice dice(seed);
      for (int turn = 0; turn < 40; ++turn) {
        dice.submit_to(engine);
        if (dice.one_in(3)) engine.cancel(dice.between(0, 4 * turn));
        if (dice.one_in(20)) engine.pipeline.flush_cache();
        engine.pipeline.expert_load(dice.one_in(2));
        while (engine.pipeline.stats().waiting > 4) std::this_thread::yield();
      }
    };
    const std::jthread actors[] = {std::jthread(act, 1), std::jthread(act, 2), std::jthread(act, 3)};
  }
  engine.finish();
  EXPECT_GT(engine.pipeline.stats().generated_tokens, 1000);
}

TEST(Scheduler, AGroupReadsItsPromptOnce) {
  for (const int step_tokens : {50, 1000}) {
    Engine engine(step_tokens, 8, 30);
    for (int i = 0; i < 8; ++i) engine.submit(text(3 * kPageTokens + 1), {.max_tokens = 1});
    engine.finish();
    EXPECT_EQ(engine.device.tokens_read, 3 * kPageTokens + 8);
  }
}

TEST(Scheduler, GeneratedPagesServeTheNextTurn) {
  Engine engine(100, 4, 30);
  const Client& first = engine.submit(text(10), {.max_tokens = 130});
  engine.finish();
  const Client& second = engine.submit(first.tokens + text(5), {.max_tokens = 1});
  engine.finish();
  EXPECT_EQ(second.cached_tokens, 2 * kPageTokens);
}

TEST(Scheduler, APageMatchesOnlyAfterItsOwnPrefix) {
  Engine engine(500, 4, 30);
  engine.submit(text(64, 1) + text(65, 2), {.max_tokens = 1});
  engine.submit(text(64, 3) + text(65, 4), {.max_tokens = 1});
  const Client& crossed = engine.submit(text(64, 1) + text(65, 4), {.max_tokens = 1});
  engine.finish();
  EXPECT_EQ(crossed.cached_tokens, kPageTokens);
}

TEST(Scheduler, EvictionTakesTheEndOfTheLeastRecentlyUsedPrefix) {
  Engine engine(500, 1, 6);
  const auto cached_tokens = [&](int prompt) {
    const Client& client = engine.submit(text(2 * kPageTokens + 1, prompt), {.max_tokens = 1});
    engine.finish();
    return client.cached_tokens;
  };
  for (const int prompt : {1, 2, 1, 3}) cached_tokens(prompt);
  EXPECT_EQ(cached_tokens(1), 2 * kPageTokens);
  EXPECT_EQ(cached_tokens(2), kPageTokens);
}

TEST(Scheduler, DecodingGoesOnAtEveryStepOfALongPromptAndStepsOverlap) {
  Engine engine(16, 4, 30);
  const Client& decoding = engine.submit(text(3), {.max_tokens = 100});
  const Client& reading = engine.submit(text(600, 1), {.max_tokens = 1});
  for (int steps = 1; reading.finish == Finish::running; ++steps) {
    engine.step();
    ASSERT_EQ(decoding.generated(), steps);
  }
  engine.finish();
  EXPECT_EQ(engine.device.overlapped, engine.pipeline.stats().steps - 1);
  EXPECT_EQ(engine.device.tokens_read, 3 + 99 + 600);
}

TEST(Scheduler, AShortPromptPassesAQueueOfLongOnesButCannotStarveIt) {
  Engine engine(100, 4, 300);
  for (int i = 0; i < 8; ++i) engine.submit(text(1000, i), {.max_tokens = 1});
  engine.step();
  const Client& quick = engine.submit(text(5), {.max_tokens = 1});
  engine.step();
  engine.step();
  EXPECT_EQ(quick.finish, Finish::length);

  for (int steps = 0; engine.clients.at(7).finish == Finish::running; ++steps) {
    ASSERT_LT(steps, 300);
    engine.submit(text(40, steps), {.max_tokens = 3});
    engine.step();
  }
  engine.finish();
}

TEST(Scheduler, InPlaceKeepsItsKvAndSharesNoneOfIt) {
  Engine engine(500, 4, 30);
  Client& kept = engine.submit(text(100), {.max_tokens = 200});
  engine.step();
  engine.pause(Pause::in_place);
  kept.kept.assign(kept.tokens.size() - 1, 0);
  engine.refit();
  engine.pipeline.resume();
  engine.finish();
  EXPECT_EQ(engine.pipeline.stats().cached_pages, 0);
  const Client& later = engine.submit(kept.tokens, {.max_tokens = 3});
  engine.finish();
  EXPECT_EQ(later.cached_tokens, 0);
}

TEST(Scheduler, ANanFailsOnlyItsOwnRequestEvenThroughSharedPages) {
  Engine engine(500, 4, 30);
  const Client& poisoned = engine.submit(text(130) + Tokens{kPoison}, {.max_tokens = 5});
  const Client& sharer = engine.submit(text(140), {.max_tokens = 5});
  engine.finish();
  EXPECT_EQ(poisoned.finish, Finish::error);
  EXPECT_EQ(sharer.finish, Finish::length);
}

TEST(Scheduler, AFailedLaunchLeavesNoPageThatItWasToWrite) {
  Engine engine(500, 4, 30);
  engine.submit(text(200), {});
  engine.device.fails_next = true;
  EXPECT_THROW(engine.step(), std::runtime_error);
  EXPECT_EQ(engine.pipeline.stats().free_pages, 30);
  engine.clients.clear();
  engine.submit(text(200), {});
  engine.finish();
}

}  // namespace
}  // namespace expertly::simulated
