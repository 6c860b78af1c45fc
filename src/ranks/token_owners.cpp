#include "ranks/token_owners.h"

namespace expertly {
namespace {

Collective::Transfer rows_of(int peer, const void* array, size_t row_bytes, int first, int count) {
  return {peer, static_cast<std::byte*>(const_cast<void*>(array)) + first * row_bytes, count * row_bytes};
}

}  // namespace

TokenOwners::TokenOwners(const Ranks& ranks, int tokens, std::span<const int> group_tokens)
    : ranks_(ranks), rank_(ranks.all().rank()), size_(ranks.all().size()) {
  for (int group = 0; group < ranks.groups(); ++group) {
    const int start = total();
    const int count = group_tokens.empty() ? tokens : group_tokens[group];
    const int each = ceil_div(count, ranks.size());
    for (int i = 1; i <= ranks.size(); ++i) starts_.push_back(start + min(each * i, count));
    most_ = max(most_, each);
  }
}

void TokenOwners::dispatch(Program& program, std::initializer_list<Array> arrays) const {
  Transfers sends, receives;
  for (const Array& array : arrays) {
    for (int peer = 0; peer < size_; ++peer) {
      sends.push_back(rows_of(peer, array.own, array.row_bytes, 0, count()));
      receives.push_back(rows_of(peer, array.all, array.row_bytes, starts_[peer], count_of(peer)));
    }
  }
  ranks_.exchange(program, std::move(sends), std::move(receives));
}

void TokenOwners::combine(Program& program, const bf16* all, int width, bf16* own) const {
  const Program::Scope scope(program);
  bf16* received = program.buffers().take<bf16>(size_t{1} * size_ * most_ * width);
  Transfers sends, receives;
  for (int peer = 0; peer < size_; ++peer) {
    sends.push_back(rows_of(peer, all, sizeof(bf16) * width, starts_[peer], count_of(peer)));
    receives.push_back(rows_of(peer, received, sizeof(bf16) * width, peer * count(), count()));
  }
  ranks_.exchange(program, std::move(sends), std::move(receives));
  if (count() > 0) program.add(SumRows{received, size_, int64_t{count()} * width, own});
}

void TokenOwners::share_in_group(Program& program, bf16* y, int width) const {
  Transfers sends, receives;
  for (int i = 0; i < ranks_.size(); ++i) {
    const int peer = rank_ - ranks_.rank() + i;
    if (peer == rank_) continue;
    sends.push_back(rows_of(peer, y, sizeof(bf16) * width, first(), count()));
    receives.push_back(rows_of(peer, y, sizeof(bf16) * width, first_in_group(peer), count_of(peer)));
  }
  ranks_.exchange(program, std::move(sends), std::move(receives));
}

}  // namespace expertly
