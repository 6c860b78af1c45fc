// Prefill attention on TMA and wgmma. A batch's decoding sequences are left alone.
#pragma once

#include "ops/backend.h"

namespace expertly::hopper {

bool has_prompt_kernel(const AttentionOp& op);
bool has_prompt_kernel(const ExpandedAttentionOp& op);

void attend_prompts(const AttentionOp& op, Context context);
void attend_prompts(const ExpandedAttentionOp& op, Context context);

}  // namespace expertly::hopper
