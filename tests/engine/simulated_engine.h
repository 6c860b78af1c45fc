// The engine's pipeline on the simulated device, with clients that check every event.
#pragma once

#include <set>

#include "engine/request.h"
#include "engine/simulated_device.h"

namespace expertly::simulated {

using Tokens = std::vector<int>;

inline Tokens text(int length, uint64_t seed = 0) {
  Tokens tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = static_cast<int>(mix_bits(seed << 20 | i) % kPoison);
  return tokens;
}

inline Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

inline uint32_t mask_at(size_t length) { return static_cast<uint32_t>(mix_bits(length)) | 1U; }

// A request as its sender sees it. It checks each event against the model, computed with no cache.
struct Client {
  const Model& model;
  Tokens tokens;
  SamplingParams params;
  int prompt_tokens = static_cast<int>(tokens.size());
  int unmasked_tokens = 0;
  std::vector<int64_t> kept{};  // the versions of the KV that an in-place refit left it
  bool unknown_kv = false;      // it may or may not have kept some
  int reported = 0, cached_tokens = 0;
  Finish finish = Finish::running;

  int generated() const { return static_cast<int>(tokens.size()) - prompt_tokens; }
  bool masks_next() const { return params.masked && generated() >= unmasked_tokens; }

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
    Reference reference(model);
    std::vector<float> scores;
    std::vector<uint16_t> experts;
    for (int i = 0; i < std::ssize(tokens); ++i) {
      if (params.prompt_logprobs && generated() == 0 && i >= std::max(params.prompt_logprobs_start, 1))
        scores.push_back(logprob_of(reference.context(), tokens[i]));
      reference.read(tokens[i], i < std::ssize(kept) ? kept[i] : event.weight_version);
      if (params.return_experts && i >= reported) experts.push_back(expert_of(reference.context()));
    }
    const auto mask = masks_next() ? std::optional(mask_at(tokens.size())) : std::nullopt;
    EXPECT_EQ(event.token, token_of(reference.context(), reference.ids(), *params.seed, mask));
    EXPECT_EQ(event.logprob, logprob_of(reference.context(), event.token));
    EXPECT_EQ(event.prompt_logprobs, scores);
    EXPECT_EQ(event.experts, experts);
  }
};

// A few tokens are nearly free, so the number of drafts changes with the batch.
constexpr StepCosts kCosts{.dense_bytes = 1, .ridge_tokens = 8};

class Engine {
 public:
  Engine(int step_tokens, int sequences, int pages, Model simulated = {}, int snapshots = 8,
         std::launch policy = std::launch::deferred, int records = 1024)
      : model(std::move(simulated)),
        layout(model.caches()),
        limits{step_tokens,
               sequences,
               pages + 1,
               longest_context(pages),
               model.has_state ? sequences + snapshots : 0,
               model.drafts,
               records},
        device(model, limits, policy),
        pipeline(device, layout, limits, ExpertLog(1, kExperts, 1),
                 {model.adapts ? std::nullopt : std::optional(model.drafts), kCosts}) {}

  Client& submit(const Tokens& prompt, SamplingParams params, int unmasked_tokens = 0) {
    const std::scoped_lock lock(mutex_);
    params.seed = clients.size();
    const int64_t id = pipeline.submit(make_sequence(prompt, params, {.vocab_size = kVocab}, limits.context));
    Client& client = clients.emplace(id, Client{model, prompt, params}).first->second;
    pipeline.defer_masks(id, client.unmasked_tokens = unmasked_tokens);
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

  Model model;
  CacheLayout layout;
  Limits limits;
  Device device;
  Pipeline pipeline;
  std::map<int64_t, Client> clients;

 private:
  int longest_context(int pages) const {
    int context = 4096;
    while (layout.pages_for(context, model.drafts) > pages + 1) context -= kPageTokens;
    return context;
  }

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
    if (client.masks_next())
      pipeline.allow_tokens(id, {static_cast<int32_t>(mask_at(client.tokens.size())), 0});
  }

  std::mutex mutex_;
  std::set<int64_t> cancelled_;
};

}  // namespace expertly::simulated
