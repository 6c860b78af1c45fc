// A model for testing the engine without one. Each layer's entry is a hash of the token, the weight version
// and the entries that it sees, a state is a hash of the token and the state before, and a sampled token is a
// hash of all of those. So any wrong, stale or overwritten value changes the output.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/common.h"
#include "ops/cache.h"

namespace expertly::simulated {

constexpr int kVocab = 64;
constexpr int kExperts = 8;
constexpr int kPoison = kVocab - 1;  // its entries are NaNs, which spread over its chunk; it is never sampled
constexpr uint64_t kNan = 1;

inline uint64_t plus(uint64_t a, uint64_t b) { return a == kNan || b == kNan ? kNan : a + b; }

inline uint64_t next_entry(uint64_t seen, int token, int64_t version, size_t layer) {
  return seen == kNan || token == kPoison ? kNan
                                          : mix_bits(seen + mix_bits((token * 1000 + version) << 8 | layer));
}

// `context` is the sum of all that a token sees.
inline uint16_t expert_of(uint64_t context) { return context % kExperts; }

inline float logprob_of(uint64_t context, int token) {
  return -static_cast<float>(mix_bits(context + token) % 4096);
}

// `ids` is the sum of the sequence's token ids, which stands for its penalties.
inline int token_of(uint64_t context, int64_t ids, uint64_t seed, std::optional<uint32_t> mask) {
  int token = static_cast<int>(mix_bits(context + ids + seed) % kPoison);
  while (mask && (token >= 32 || (*mask >> token & 1) == 0)) token = (token + 1) % 32;
  return token;
}

struct Model {
  std::vector<int> windows = {0};  // of each attention layer; 0 sees the whole history
  bool has_state = false;
  int drafts = 0;
  bool adapts = false;  // each step chooses how many of those to verify

  std::vector<CacheSpec> caches() const {
    std::vector<CacheSpec> all;
    const auto add = [&](CacheSpec::Keep keep, int window) {
      all.push_back({keep, window, 1, 1, DType::i64});
    };
    for (const int window : windows)
      add(window > 0 ? CacheSpec::Keep::window : CacheSpec::Keep::history, window);
    if (has_state) add(CacheSpec::Keep::state, 0);
    return all;
  }
};

// The model with no cache to manage, reading one token after another.
class Reference {
 public:
  explicit Reference(const Model& model) : model_(model), sums_(model.windows.size(), {0}) {}

  uint64_t context() const { return context_; }
  int64_t ids() const { return ids_; }

  void read(int token, int64_t version) {
    ids_ += token;
    context_ = state_ = model_.has_state ? next_entry(state_, token, version, sums_.size()) : 0;
    for (size_t layer = 0; layer < sums_.size(); ++layer) {
      std::vector<uint64_t>& sums = sums_[layer];
      const int window = model_.windows[layer];
      const uint64_t seen = sums.back() - sums[window > 0 ? max<int64_t>(std::ssize(sums) - window, 0) : 0];
      const uint64_t entry = next_entry(seen, token, version, layer);
      sums.push_back(sums.back() + entry);
      context_ += seen + entry;
    }
  }

 private:
  const Model& model_;
  std::vector<std::vector<uint64_t>> sums_;  // of each layer's first n entries
  uint64_t state_ = 0, context_ = 0;
  int64_t ids_ = 0;
};

}  // namespace expertly::simulated
