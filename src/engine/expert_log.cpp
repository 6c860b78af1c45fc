#include "engine/expert_log.h"

#include <algorithm>
#include <utility>

namespace expertly {

void ExpertLog::store(int slot, const uint16_t* ids) {
  const size_t page = slot / kPageTokens;
  if (page >= pages_.size()) pages_.resize(page + 1);
  pages_[page].resize(kPageTokens * ids_per_token());
  std::copy_n(ids, ids_per_token(), pages_[page].data() + slot % kPageTokens * ids_per_token());
}

void ExpertLog::count(const uint16_t* ids) {
  for (int layer = 0; layer < layers_; ++layer) {
    for (const uint16_t id : std::span(ids + layer * top_k_, top_k_)) {
      if (id < experts_) ++load_[layer * experts_ + id];
    }
  }
}

std::span<const uint16_t> ExpertLog::at(int slot) const {
  if (ids_per_token() == 0) return {};
  return std::span(pages_[slot / kPageTokens]).subspan(slot % kPageTokens * ids_per_token(), ids_per_token());
}

std::vector<int64_t> ExpertLog::load(bool reset) {
  return reset ? std::exchange(load_, std::vector<int64_t>(load_.size())) : load_;
}

}  // namespace expertly
