// The portable exchange between attention groups and experts. The ranks of a group have the same tokens, and
// each owns a slice of them. An owner sends its slice to every rank, and sums what they send back.
#pragma once

#include "ranks/ranks.h"

namespace expertly {

class TokenOwners {
 public:
  // Something that has a row for each token.
  struct Array {
    const void* own;
    void* all;
    size_t row_bytes;
  };

  // This rank's group has `tokens`. Without `group_tokens`, so has every other.
  TokenOwners(const Ranks& ranks, int tokens, std::span<const int> group_tokens);

  // This rank's slice, among its group's tokens.
  int first() const { return first_in_group(rank_); }
  int count() const { return count_of(rank_); }

  int total() const { return starts_.back(); }
  int most() const { return most_; }  // that any rank owns

  // Every rank gets all the owners' rows, in the order of the ranks.
  void dispatch(Program& program, std::initializer_list<Array> arrays) const;

  // `own` becomes the sum, in the order of the ranks, of its tokens' rows in every rank's `all`.
  void combine(Program& program, const bf16* all, int width, bf16* own) const;

  // `y` has a row for each of the group's tokens. Each rank gets those that the others own.
  void share_in_group(Program& program, bf16* y, int width) const;

 private:
  int count_of(int rank) const { return starts_[rank + 1] - starts_[rank]; }
  int first_in_group(int rank) const { return starts_[rank] - starts_[rank - rank % ranks_.size()]; }

  const Ranks& ranks_;
  int rank_, size_;  // among all ranks
  std::vector<int> starts_{0};
  int most_ = 0;
};

}  // namespace expertly
