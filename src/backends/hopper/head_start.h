// Memory would idle until a layer's pairs are chosen and sorted. So as soon as an expert is known to be
// needed, each thread block asks L2 for a piece of its weights.
#pragma once

#include "formats/weights.h"

namespace expertly::hopper {

struct HeadStart {
  static constexpr int kBytes = 8 << 20;  // at most, in all: about what memory delivers meanwhile

  const std::byte* weights = nullptr;
  int64_t expert_bytes = 0;
  int experts = 0;  // with none, nothing is fetched
  int block_step = 0, piece_bytes = 0;

  HeadStart() = default;

  // For so many blocks, if each asks for a piece of so many choices.
  HeadStart(const Weights& stack, int blocks, int choices)
      : weights(reinterpret_cast<const std::byte*>(stack.codes)),
        expert_bytes(stack.parts * stack.bytes_of_rows(stack.rows)) {
    constexpr int kLine = 128;
    block_step = static_cast<int>(expert_bytes / blocks / kLine * kLine);
    piece_bytes = min(block_step, kBytes / blocks / max(choices, 1) / kLine * kLine);
    experts = piece_bytes > 0 ? stack.experts : 0;
  }
};

}  // namespace expertly::hopper
