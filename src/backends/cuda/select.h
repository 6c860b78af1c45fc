// An indexer's choice takes two kernels: one scores every block that a token can see, and one finds the best.
// Tokens take them in rounds, so that the scores fit in a bounded scratch.
#pragma once

#include "ops/sparse.h"

namespace expertly::gpu {

// Some tokens of a SelectOp, which all decode or all prefill.
struct SelectRound {
  static constexpr int kTileKeys = 16;  // scores are written in whole tiles

  SelectOp op;
  int first_token, tokens;
  uint32_t* scores;  // [tokens, stride], as by score_key
  int64_t stride;

  bool decodes() const { return first_token < op.keys.batch.decoding; }
  EX_HD uint32_t* scores_of(int token) const { return scores + (token - first_token) * stride; }
};

// Scores a round, on every card.
void score_blocks(const SelectRound& round, Stream stream);
using ScoreBlocks = decltype(score_blocks);

size_t selection_scratch_bytes(const SelectOp& op);
void select(const SelectOp& op, ScoreBlocks& score, std::byte* scratch, Stream stream);

}  // namespace expertly::gpu
