// Prefill attention on TMA and wgmma. A batch's decoding sequences are left alone.
#pragma once

#include "backends/cuda/dispatch.h"
#include "ops/backend.h"

namespace expertly::hopper {

bool has_prompt_kernel(const AttentionOp& op);
bool has_prompt_kernel(const ExpandedAttentionOp& op);

// If `rounded` has codes, the outputs go there and not to y. Heads must then be whole blocks of 128.
void attend_prompts(const AttentionOp& op, Context context, const gpu::QuantizeOp& rounded = {});
void attend_prompts(const ExpandedAttentionOp& op, Context context);

}  // namespace expertly::hopper
