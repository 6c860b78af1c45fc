// Checks what a caller asks for, and makes a sequence of it.
#pragma once

#include "engine/sequence.h"

namespace expertly {

uint64_t random_seed();

void check_prompt(std::span<const int> prompt, int vocab, int context);

Sequence make_sequence(std::vector<int> prompt, const SamplingParams& params, const ModelInfo& model,
                       int context);

}  // namespace expertly
