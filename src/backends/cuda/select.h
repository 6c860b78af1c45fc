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
  uint32_t* rows;  // [tokens, stride]
  int64_t keys;    // no token has more
  int64_t stride;

  static int64_t stride_for(int64_t keys) { return keys + round_up(keys / kTileKeys, kTileKeys); }

  EX_HD bool decodes() const { return first_token < op.keys.batch.decoding; }
  EX_HD bool has_scores() const { return keys > op.budget; }

  // As by score_key.
  EX_HD uint32_t* scores_of(int token) const { return rows + (token - first_token) * stride; }

  // The greatest score in each tile, with which the choice need not read most tiles. Only decoding has them:
  // arithmetic bounds a prompt's scores, so there they would cost more than they save.
  EX_HD uint32_t* maxima_of(int token) const { return scores_of(token) + keys; }
};

// Scores a round, on every card.
void score_blocks(const SelectRound& round, Stream stream);
using ScoreBlocks = decltype(score_blocks);

size_t selection_scratch_bytes(const SelectOp& op);

// If the whole batch decodes, the next kernel starts only once those before this operation have finished. So
// it may read what they wrote while the choice is still being made, and `leaves_sms` gives it room to.
void select(const SelectOp& op, ScoreBlocks& score, bool leaves_sms, std::byte* scratch, Stream stream);

}  // namespace expertly::gpu
