#include "engine/expert_log.h"

#include <algorithm>
#include <utility>

#include "core/parallel.h"

namespace expertly {

void ExpertLog::reserve(int slot) {
  const size_t page = slot / kPageTokens;
  if (page >= pages_.size()) pages_.resize(page + 1);
  pages_[page].resize(kPageTokens * ids_per_token());
}

void ExpertLog::add(std::vector<Token> tokens) {
  settle();
  unread_ = std::move(tokens);
}

// A prompt has millions of ids, so threads share out its layers.
void ExpertLog::settle() {
  if (unread_.empty()) return;
  const std::vector<Token> tokens = std::exchange(unread_, {});
  constexpr size_t kWorthSharing = 1 << 18;  // ids: a few hundred microseconds of work
  constexpr int kLayersInShare = 4;          // a cache line of each token, if it has eight experts a layer
  for (const Token& token : tokens) reserve(token.slot);
  const int each = tokens.size() * ids_per_token() < kWorthSharing ? layers_ : kLayersInShare;
  parallel_for(ceil_div(layers_, each), [&](int64_t share) {
    const int64_t first = share * each;
    const int64_t end = min<int64_t>(first + each, layers_);
    for (const Token& token : tokens) {
      uint16_t* kept = pages_[token.slot / kPageTokens].data() + token.slot % kPageTokens * ids_per_token();
      std::copy(token.ids + first * top_k_, token.ids + end * top_k_, kept + first * top_k_);
      if (!token.adds_to_load) continue;
      for (int64_t layer = first; layer < end; ++layer) {
        for (const uint16_t id : std::span(token.ids + layer * top_k_, top_k_)) {
          if (id < experts_) ++load_[layer * experts_ + id];
        }
      }
    }
  });
}

std::span<const uint16_t> ExpertLog::at(int slot) {
  settle();
  if (ids_per_token() == 0) return {};
  return std::span(pages_[slot / kPageTokens]).subspan(slot % kPageTokens * ids_per_token(), ids_per_token());
}

std::vector<int64_t> ExpertLog::load(bool reset) {
  settle();
  return reset ? std::exchange(load_, std::vector<int64_t>(load_.size())) : load_;
}

}  // namespace expertly
