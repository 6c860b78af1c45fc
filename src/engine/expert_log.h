#pragma once

#include <span>
#include <vector>

#include "ops/cache.h"

namespace expertly {

// The experts that each token in the cache chose, and each expert's load. It is on the host, and grows as
// pages come into use.
class ExpertLog {
 public:
  ExpertLog(int layers, int experts, int top_k)
      : layers_(layers), experts_(experts), top_k_(top_k), load_(static_cast<size_t>(layers) * experts) {}

  size_t ids_per_token() const { return static_cast<size_t>(layers_) * top_k_; }

  struct Token {
    int slot;
    const uint16_t* ids;  // [layers, top_k]
    bool adds_to_load;
  };

  // Gives the slot's page its memory. That takes milliseconds for a long prompt, so it is best done while the
  // device works.
  void reserve(int slot);

  // The ids are read later, so that a step's tokens need not wait for that. They must last until the next
  // call of one of these four.
  void add(std::vector<Token> tokens);
  void settle();
  std::span<const uint16_t> at(int slot);
  std::vector<int64_t> load(bool reset);

 private:
  int layers_, experts_, top_k_;
  std::vector<std::vector<uint16_t>> pages_;
  std::vector<int64_t> load_;
  std::vector<Token> unread_;
};

}  // namespace expertly
