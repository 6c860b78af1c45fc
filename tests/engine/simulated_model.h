// A device and a model for testing the engine without either. A KV entry is a hash of the token, the weight
// version and the entry before, and a sampled token is a hash of every entry that the page list leads to. So
// any wrong, stale or overwritten entry changes the output.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <set>

#include "engine/pipeline.h"
#include "engine/step_inputs.h"

namespace expertly::simulated {

constexpr int kVocab = 64;
constexpr int kExperts = 8;
constexpr int kPoison = kVocab - 1;  // its KV is a NaN, which spreads over its chunk; it is never sampled
constexpr uint64_t kNan = 1;

inline uint64_t next_entry(uint64_t before, int token, int64_t version) {
  return before == kNan || token == kPoison ? kNan : mix_bits(before + mix_bits(token * 1000 + version));
}

inline uint16_t expert_of(uint64_t entry) { return entry % kExperts; }

// `context` is the sum of the entries so far.
inline float logprob_of(uint64_t context, int token) {
  return -static_cast<float>(mix_bits(context + token) % 4096);
}

inline int token_of(uint64_t context, uint64_t seed, std::optional<uint32_t> mask) {
  int token = static_cast<int>(mix_bits(context + seed) % kPoison);
  while (mask && (token >= 32 || (*mask >> token & 1) == 0)) token = (token + 1) % 32;
  return token;
}

// Like a GPU, it reads a step's inputs and writes its results some time after the launch: on a thread of its
// own, or else as late as it can.
class Device final : public Executor {
 public:
  Device(const Limits& limits, std::launch policy)
      : limits_(limits), policy_(policy), cache_(limits.pages * kPageTokens), sampled_(limits.step_tokens) {
    for (Half& half : halves_) {
      half.inputs.resize(StepInputs::most_bytes(limits, kVocab));
      half.samples.resize(limits.step_tokens);
      half.likeliest.resize(limits.step_tokens * SampleOp::kMaxLikeliest);
      half.experts.resize(limits.step_tokens);
    }
  }

  std::function<StepResults()> launch(std::span<const Chunk> chunks) override {
    if (std::exchange(fails_next, false)) throw std::runtime_error("the device failed");
    EXPECT_LE(++unfinished_, 2);
    overlapped += unfinished_ == 2;
    const StepShape shape = StepShape::of(chunks, limits_);
    check(chunks, shape);
    Half& half = halves_[launches_++ % 2];
    Carver memory(half.inputs.data());
    const StepInputs inputs(memory, shape);
    inputs.write(chunks, shape, 0);
    const auto work = [=, this, &half, before = last_, weights = version]() mutable {
      if (before.valid()) std::exchange(before, {}).wait();
      run(inputs, shape, weights, half);
    };
    last_ = std::async(policy_, work);
    return [=, this, &half, done = last_] {
      done.wait();
      --unfinished_;
      return StepResults{half.samples.data(), half.likeliest.data(), inputs.cache_slots, half.experts.data()};
    };
  }

  void lose_cache() { std::ranges::fill(cache_, kNan); }

  int64_t version = 0;
  bool fails_next = false;
  int64_t tokens_read = 0, overlapped = 0;

 private:
  struct Half {
    std::vector<std::byte> inputs;
    std::vector<Sample> samples, likeliest;
    std::vector<uint16_t> experts;
  };

  // No page has two writers, and none is written once an earlier chunk, or another's prefix, has it.
  void check(std::span<const Chunk> chunks, const StepShape& shape) {
    EXPECT_LE(shape.tokens, limits_.step_tokens);
    EXPECT_LE(shape.sequences, limits_.sequences);
    std::set<int> in_use = {0};
    for (const Chunk& chunk : chunks) {
      const Sequence::Run& run = chunk.sequence->run;
      EXPECT_GE(chunk.begin, run.borrowed);
      for (int page = 0; page < ceil_div(chunk.end, kPageTokens); ++page) {
        const bool alone = in_use.insert(run.pages.at(page)).second;
        EXPECT_TRUE(alone || page < run.borrowed / kPageTokens);
        EXPECT_LT(run.pages[page], limits_.pages);
      }
      tokens_read += chunk.tokens();
    }
  }

  void run(const StepInputs& in, const StepShape& shape, int64_t weights, Half& half) {
    std::vector<uint64_t> contexts(shape.tokens);
    for (int s = 0; s < shape.sequences; ++s) {
      const int* pages = in.words + in.page_starts[s];
      const auto entry = [&](int at) {
        return cache_[pages[at / kPageTokens] * kPageTokens + at % kPageTokens];
      };
      uint64_t context = 0;
      const auto attend = [&](uint64_t key) {
        context = context == kNan || key == kNan ? kNan : context + key;
      };
      for (int at = 0; at < in.positions[in.token_starts[s]]; ++at) attend(entry(at));
      for (int t = in.token_starts[s]; t < in.token_starts[s + 1]; ++t) {
        const int id = in.token_ids[t] < 0 ? sampled_[~in.token_ids[t]] : in.token_ids[t];
        cache_[in.cache_slots[t]] =
            next_entry(in.positions[t] > 0 ? entry(in.positions[t] - 1) : 0, id, weights);
        attend(entry(in.positions[t]));
        half.experts[t] = expert_of(entry(in.positions[t]));
        contexts[t] = context;
      }
      for (int t = in.token_starts[s]; t < in.token_starts[s + 1] && context == kNan; ++t)
        cache_[in.cache_slots[t]] = kNan;
    }
    for (int row = 0; row < shape.rows; ++row) {
      const SampleRule& rule = in.rules[row];
      const uint64_t context = contexts[in.row_tokens[row]];
      std::optional<uint32_t> mask;
      if (rule.adjustment.mask >= 0) mask = in.words[rule.adjustment.mask];
      sampled_[row] = rule.given >= 0 ? rule.given : token_of(context, rule.seed, mask);
      half.samples[rule.place] = {sampled_[row], context == kNan ? NAN : logprob_of(context, sampled_[row])};
    }
  }

  Limits limits_;
  std::launch policy_;
  std::vector<uint64_t> cache_;
  std::vector<int> sampled_;
  Half halves_[2];
  int launches_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::shared_future<void> last_;
};

}  // namespace expertly::simulated
