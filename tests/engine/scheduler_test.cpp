// The scheduler, the pages and the pipeline together, under a simulated model.
#include <random>
#include <thread>

#include "engine/request.h"
#include "engine/simulated_model.h"

namespace expertly::simulated {
namespace {

using Tokens = std::vector<int>;

Tokens text(int length, uint64_t seed = 0) {
  Tokens tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = static_cast<int>(mix_bits(seed << 20 | i) % kPoison);
  return tokens;
}

Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

uint32_t mask_at(size_t length) { return static_cast<uint32_t>(mix_bits(length)) | 1U; }

// A request as its sender sees it. It checks each event against the model, computed with no cache.
struct Client {
  Tokens tokens;
  SamplingParams params;
  int prompt_tokens = static_cast<int>(tokens.size());
  std::vector<int64_t> kept{};  // the versions of the KV that an in-place refit left it
  bool unknown_kv = false;      // it may or may not have kept some
  int reported = 0, cached_tokens = 0;
  Finish finish = Finish::running;

  int generated() const { return static_cast<int>(tokens.size()) - prompt_tokens; }

  void receive(const Generated& event) {
    EXPECT_EQ(std::exchange(finish, event.finish), Finish::running);
    if (finish == Finish::abort) return;
    ASSERT_EQ(finish == Finish::error, std::ranges::count(tokens, kPoison) > 0) << event.error;
    if (finish == Finish::error) return;
    if (!unknown_kv) check_values(event);
    if (generated() == 0) cached_tokens = event.cached_tokens;
    reported += static_cast<int>(event.experts.size());
    tokens.push_back(event.token);
    const bool stops = std::ranges::count(params.stop_token_ids, event.token) > 0;
    EXPECT_EQ(finish, stops                              ? Finish::stop
                      : generated() == params.max_tokens ? Finish::length
                                                         : Finish::running);
  }

  void check_values(const Generated& event) const {
    uint64_t entry = 0;
    uint64_t context = 0;
    std::vector<float> scores;
    std::vector<uint16_t> experts;
    for (int i = 0; i < std::ssize(tokens); ++i) {
      if (params.prompt_logprobs && generated() == 0 && i >= std::max(params.prompt_logprobs_start, 1))
        scores.push_back(logprob_of(context, tokens[i]));
      context += entry = next_entry(entry, tokens[i], i < std::ssize(kept) ? kept[i] : event.weight_version);
      if (params.return_experts && i >= reported) experts.push_back(expert_of(entry));
    }
    const auto mask = params.masked ? std::optional(mask_at(tokens.size())) : std::nullopt;
    EXPECT_EQ(event.token, token_of(context, *params.seed, mask));
    EXPECT_EQ(event.logprob, logprob_of(context, event.token));
    EXPECT_EQ(event.prompt_logprobs, scores);
    EXPECT_EQ(event.experts, experts);
  }
};

class Engine {
 public:
  Engine(int step_tokens, int sequences, int pages, std::launch policy = std::launch::deferred)
      : limits{step_tokens, sequences, pages + 1, pages * kPageTokens},
        device(limits, policy),
        pipeline(device, limits, ExpertLog(1, kExperts, 1)) {}

  Client& submit(const Tokens& prompt, SamplingParams params) {
    const std::scoped_lock lock(mutex_);
    params.seed = clients.size();
    const int64_t id = pipeline.submit(make_sequence(prompt, params, {.vocab_size = kVocab}, limits.context));
    Client& client = clients.emplace(id, Client{prompt, params}).first->second;
    give_mask(id, client);
    return client;
  }

  // A step that another thread has just finished may still hold an event for it.
  void cancel(int64_t id) {
    pipeline.cancel(id);
    const std::scoped_lock lock(mutex_);
    cancelled_.insert(id);
  }

  size_t step() { return deliver(pipeline.step(device.version)); }
  void pause(Pause mode) { deliver(pipeline.pause(mode, device.version)); }

  void refit() {
    pipeline.quiesce("refit", true);
    ++device.version;
  }

  // The oldest request always advances, so an event is never further off than one reading of a context.
  void finish() {
    for (int quiet = 0; pipeline.busy(); quiet = step() > 0 ? 0 : quiet + 1)
      ASSERT_LE(quiet, 2 * (limits.context / (limits.step_tokens - limits.sequences + 1) + 3));
    const EngineStats stats = pipeline.stats();
    EXPECT_EQ(stats.free_pages + stats.cached_pages, stats.pages);
    for (const auto& [id, client] : clients)
      EXPECT_TRUE(client.finish != Finish::running || cancelled_.contains(id)) << "request " << id;
  }

  Limits limits;
  Device device;
  Pipeline pipeline;
  std::map<int64_t, Client> clients;

 private:
  size_t deliver(const std::vector<Generated>& events) {
    const std::scoped_lock lock(mutex_);
    for (const Generated& event : events) {
      Client& client = clients.at(event.request);
      client.receive(event);
      give_mask(event.request, client);
    }
    return events.size();
  }

  void give_mask(int64_t id, const Client& client) {
    if (client.params.masked)
      pipeline.allow_tokens(id, {static_cast<int32_t>(mask_at(client.tokens.size())), 0});
  }

  std::mutex mutex_;
  std::set<int64_t> cancelled_;
};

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
    for (int copies = one_in(4) ? 3 : 1; copies > 0; --copies) engine.submit(prompt, params);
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

TEST(Scheduler, AnyTrafficGetsTheRightAnswersAndReturnsEveryPage) {
  EngineStats all;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int sequences = dice.one_in(4) ? 40 : dice.between(1, 8);
    Engine engine(sequences + dice.between(0, dice.one_in(3) ? 5 : 300), sequences,
                  dice.between(1, dice.one_in(2) ? 10 : 60));
    for (int turn = 0; turn < 300; ++turn) {
      if (dice.one_in(10)) dice.submit_to(engine);
      if (dice.one_in(25)) engine.cancel(std::ssize(engine.clients) - dice.between(1, 6));
      if (dice.one_in(100)) engine.pipeline.flush_cache();
      if (dice.one_in(60)) pause_and_meddle(engine, dice);
      engine.step();
    }
    engine.finish();
    all.preemptions += engine.pipeline.stats().preemptions;
    all.cached_tokens += engine.pipeline.stats().cached_tokens;
  }
  EXPECT_GT(all.preemptions, 100);
  EXPECT_GT(all.cached_tokens, 10000);
}

TEST(Scheduler, ThreadsMaySubmitCancelAndFlushWhileAnotherSteps) {
  Engine engine(100, 12, 20, std::launch::async);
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
