// The inner loop of a RecurrentOp: one head's state takes a few tokens.
#pragma once

#include <array>
#include <span>

#include "ops/recurrent.h"

namespace expertly::cpu {

constexpr int kMaxChannels = 2 * kMaxKeyWidth + kMaxValueWidth;

struct RecurrentToken {
  std::array<float, kMaxChannels> channels;  // its query, key and value
  std::array<float, kMaxKeyWidth> decay;
  std::array<float, kMaxKeyWidth> decayed_key;
  float beta;
  std::array<float, kMaxValueWidth> output;
};

// Sets each token's output. Its bits do not depend on how the tokens are divided among calls.
void advance_state(const RecurrentOp& op, int head, std::span<RecurrentToken> tokens, float* state);

}  // namespace expertly::cpu
